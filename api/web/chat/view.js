// The open conversation, and the box to write in.

import { cluster } from "../cluster/state.js";
import { h, redraw } from "../lib/dom.js";
import { count, shortName } from "../lib/format.js";
import { icon, iconButton } from "../lib/icons.js";
import { notify } from "../lib/notices.js";
import { prefs } from "../lib/prefs.js";
import { progress } from "../models/progress.js";
import { chatModels, modelFor, shelf } from "../models/shelf.js";
import { starters } from "../models/starters.js";
import { answer } from "./answer.js";
import { append, newConversation, pathTo } from "./conversation.js";
import { submitOnEnter, turn } from "./messages.js";
import { defaultSettings, showSettings } from "./settings.js";
import { conversations, save, writing } from "./store.js";

const OPENERS = ["Explain why the sky is blue", "Find primes with Python", "Plan three dinners with lentils"];
let openId = "";
let blank = null; // it is stored with its first question
let draft = prefs.get("draft");
let following = true; // the end of the conversation
let lastTop = 0;

export function current() {
  return conversations.get(openId) ?? (blank ??= newConversation(defaultSettings()));
}

export function openChat(id) {
  if (openId) blank = null; // the defaults may have changed since it was made
  openId = conversations.has(id) ? id : "";
  prefs.set("open", openId);
  follow();
}

function follow() {
  following = true;
  lastTop = 0;
  redraw();
}

function pick(model) {
  prefs.set("model", model);
  if (current() !== blank) current().model = model;
  redraw();
}

// From another view.
export function chatWith(model) {
  openChat("");
  pick(model);
  location.hash = "chat/new";
}

function ask(parent, text) {
  const conversation = current();
  const question = append(conversation, parent, "user", text);
  if (conversation === blank) {
    save(conversation);
    blank = null;
    openChat(conversation.id);
    history.replaceState(null, "", `#chat/${conversation.id}`);
  }
  retry(question.id);
}

function retry(questionId) {
  const conversation = current();
  follow();
  conversation.model = modelFor(conversation);
  answer(conversation, questionId, conversation.model);
  if (matchMedia("(hover: hover)").matches) redraw(() => document.getElementById("box")?.focus());
}

export function chatTools() {
  const conversation = current();
  const chosen = modelFor(conversation);
  const groups = Object.entries(chatModels(conversation)).filter(([, names]) => names.length);
  return [
    h("select", { class: "picker", "aria-label": "Model", value: chosen, onchange: (event) => pick(event.target.value) },
      !chosen && h("option", { value: "" }, groups.length || !shelf.known ? "Automatic" : "No model yet"),
      groups.map(([label, names]) => h("optgroup", { key: label, label }, names.map((value) => h("option", { key: value, value, title: value }, shortName(value)))))),
    h("span", { class: "grow" }),
    iconButton("sliders", "Chat settings", () => showSettings(conversation)),
  ];
}

export function chatView() {
  const conversation = current();
  const path = pathTo(conversation, conversation.leaf);
  queueMicrotask(settle);
  return [
    h("div", { key: conversation.id, id: "log", class: "scroll", onscroll },
      h("div", { class: "column" }, path.length ? path.map((message) => turn(conversation, message, { ask, retry })) : welcome(conversation))),
    composer(conversation),
  ];
}

const lacksModel = (conversation) => shelf.known && !Object.values(chatModels(conversation)).flat().length;

function welcome(conversation) {
  if (lacksModel(conversation)) {
    return h("div", { class: "welcome" }, h("h2", null, "Choose a first model"), starters(pick));
  }
  const devices = cluster.nodes.length > 1 ? `your ${count(cluster.nodes.length, "device")}` : "your own machine";
  return h("div", { class: "welcome" },
    h("img", { src: "/web/icon.svg", alt: "", width: 44, height: 44 }),
    h("h2", null, "What's on your mind?"),
    h("p", { class: "soft" }, `Answered at home, on ${devices}.`),
    progress(modelFor(conversation)),
    h("div", { class: "row openers" }, OPENERS.map((text) => h("button", { onclick: () => ask(null, text) }, text))));
}

function composer(conversation) {
  const job = writing.get(conversation.id);
  const type = (text) => {
    prefs.set("draft", (draft = text));
    redraw();
  };
  const onsubmit = (event) => {
    event.preventDefault();
    if (job || !draft.trim()) return;
    if (!conversation.leaf && lacksModel(conversation)) return notify("Choose a model first. Your message stays in the box.");
    ask(conversation.leaf, draft);
    type("");
  };
  const stop = () => {
    job?.controller.abort();
    document.getElementById("box").focus();
  };
  const onkeydown = (event) => (event.key === "Escape" ? stop() : submitOnEnter(event));
  return h("form", { key: "composer", class: "composer column", onsubmit },
    !following && iconButton("down", "Go to the end", follow, { class: "to-end" }),
    h("div", { class: "pill" },
      h("textarea", { id: "box", "aria-label": "Message", placeholder: "Message", rows: 1, dir: "auto", enterkeyhint: "send", value: draft, onkeydown, oninput: (event) => type(event.target.value) }),
      job
        ? iconButton("stop", "Stop", stop, { key: "stop", class: "primary round" })
        : h("button", { key: "send", class: "primary round", "aria-label": "Send", disabled: !draft.trim() }, icon("send"))));
}

// Only the reader scrolls up, and that is what ends the following.
function onscroll({ target: log }) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
  const now = atEnd || (following && log.scrollTop >= lastTop);
  lastTop = log.scrollTop;
  if (now !== following) {
    following = now;
    redraw();
  }
}

// After each drawing. The reader may have scrolled up since the last, before the browser has told of it.
function settle() {
  const [box, log] = ["box", "log"].map((id) => document.getElementById(id));
  if (!box) return;
  if (box.dataset.sized !== `${box.clientWidth} ${draft.length}`) {
    box.dataset.sized = `${box.clientWidth} ${draft.length}`;
    box.style.height = "auto";
    box.style.height = `${box.scrollHeight}px`;
  }
  if (following && current().leaf && log.scrollTop >= Math.min(lastTop, log.scrollHeight - log.clientHeight) - 1) {
    log.scrollTop = log.scrollHeight;
    lastTop = log.scrollTop;
  }
}
