// Conversations to and from files: {format: "hearth-conversations", version: 1, conversations: [...]}.

import { count } from "../lib/format.js";
import { complain, notify } from "../lib/notices.js";
import { VERSION, isSound, newId, pathTo } from "./conversation.js";
import { conversations, save } from "./store.js";

const FORMAT = "hearth-conversations";

function download(title, extension, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  const name = title.replace(/[^\p{L}\p{N}]+/gu, "-").replace(/^-|-$/g, "") || "conversation";
  Object.assign(document.createElement("a"), { href, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function exportJson(title, list) {
  download(title, "json", JSON.stringify({ format: FORMAT, version: VERSION, conversations: list }, null, 1));
}

export function exportMarkdown(conversation) {
  const turns = pathTo(conversation, conversation.leaf).map(
    ({ role, model, content }) => `## ${role === "user" ? "You" : model || "Answer"}\n\n${content}\n`,
  );
  const system = conversation.system ? [`## System prompt\n\n${conversation.system}\n`] : [];
  download(conversation.title, "md", [`# ${conversation.title}\n`, ...system, ...turns].join("\n"));
}

export function chooseImport() {
  const input = Object.assign(document.createElement("input"), { type: "file", accept: ".json,application/json" });
  input.onchange = () => importFile(input.files[0]).catch(complain);
  input.click();
}

// All of it or none. Nothing is overwritten: a conversation that differs from the one here comes in beside it.
async function importFile(file) {
  const data = await file.text().then(JSON.parse).catch(() => null);
  if (data?.format !== FORMAT) throw new Error(`${file.name} is not an export of this page. Choose a file that Export made.`);
  if (data.version > VERSION) throw new Error(`${file.name} is from a newer Hearth. Upgrade this node, then import it.`);
  if (!Array.isArray(data.conversations) || !data.conversations.every(isSound)) {
    throw new Error(`${file.name} is damaged, so nothing was imported. Export it again.`);
  }
  const contentOf = (one) => JSON.stringify([one.title, one.system, one.messages]);
  const here = new Set(Array.from(conversations.values(), contentOf));
  const fresh = data.conversations.filter((one) => !here.has(contentOf(one)));
  for (const one of fresh) save({ ...one, id: conversations.has(one.id) ? newId() : one.id });
  const known = data.conversations.length - fresh.length;
  notify(`Imported ${count(fresh.length, "conversation")}${known ? `; ${known} already here` : ""}.`);
}
