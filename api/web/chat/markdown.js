// An answer's Markdown. The node parses it into a tree (api/page/markdown.py), of which only known parts are built.

import { call } from "../lib/api.js";
import { copyButton } from "../lib/clipboard.js";
import { h, redraw } from "../lib/dom.js";

const TAGS = new Set("p h2 h3 h4 h5 h6 blockquote ul ol li hr br em strong s code span thead tbody tr th td".split(" "));
const RETRY_MS = 3000;
const sheets = new WeakMap(); // by message

// Until the node has answered, and if it cannot, the text is shown as it is.
export function markdown(message, growing) {
  if (!sheets.has(message)) sheets.set(message, { text: "", whole: true, settled: [], line: 0, last: [], busy: false, failed: false });
  const sheet = sheets.get(message);
  const text = message.content.replace(/\r\n?/g, "\n");
  if (!sheet.busy && (sheet.text !== text || !(growing || sheet.whole))) typeset(sheet, text, growing);
  const isBehind = sheet.text !== text && (sheet.failed || !sheet.text);
  return h("div", { class: "markdown" }, isBehind ? h("p", { class: "verbatim", dir: "auto" }, text) : [sheet.settled, sheet.last]);
}

// A growing answer sends only what can still change. At its end all of it is parsed again.
async function typeset(sheet, text, growing) {
  const began = performance.now();
  const from = growing && text.startsWith(sheet.text) ? sheet.line : 0;
  sheet.busy = true;
  try {
    const { blocks, settled, line } = await call("/page/markdown", { text: text.split("\n").slice(from).join("\n") });
    const built = blocks.map(build);
    sheet.settled = [...(from ? sheet.settled : []), ...built.slice(0, settled)];
    Object.assign(sheet, { text, whole: !from, line: from + line, last: built.slice(settled), failed: false });
  } catch {
    sheet.failed = true;
  }
  redraw();
  // It leaves most of the time to the model, which may be on the same cores.
  const pause = sheet.failed ? RETRY_MS : growing ? Math.min(Math.max(60, 4 * (performance.now() - began)), 500) : 0;
  setTimeout(() => {
    sheet.busy = false;
    redraw();
  }, pause);
}

const textOf = (tree) => (typeof tree === "string" ? tree : tree[2].map(textOf).join(""));

// For a screen reader, without the marks.
export function spoken(text) {
  const wordsOf = (tree) => (typeof tree === "string" ? tree : tree[2].map(wordsOf).join("") + (/^(a|em|strong|s|code|span)$/.test(tree[0]) ? "" : "\n"));
  return call("/page/markdown", { text }).then(({ blocks }) => blocks.map(wordsOf).join(""), () => text);
}

function build(tree) {
  if (typeof tree === "string") return tree;
  const [tag, { href, language, start, kind }, children] = tree;
  const inside = children.map(build);
  if (tag === "a" && /^(https?:\/\/|mailto:)/i.test(href)) {
    return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, inside);
  }
  if (tag === "table") return h("div", { class: "wide", tabindex: 0 }, h("table", null, inside));
  if (tag === "pre") {
    return h("figure", { class: "code" },
      h("figcaption", null, h("span", null, language || "text"), copyButton("Copy code", textOf(tree))),
      h("pre", { tabindex: 0 }, h("code", null, inside)));
  }
  return h(TAGS.has(tag) ? tag : "span", { start, scope: tag === "th" && "col", "data-kind": kind, dir: /^(p|h\d|ul|ol)$/.test(tag) && "auto" }, inside);
}
