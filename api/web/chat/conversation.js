// A conversation, as it is stored and exported. Editing and regenerating lose nothing: each adds a sibling, and `leaf`
// says which way through the tree is shown.
//
// {version: 1, id, title, updated (ms), model, system, sampling: {API field: number}, thinking: "" | "on" | "off", leaf,
//  messages: [{id, parent (null at the top), role, content, reasoning, model, end, error, stats}]}, parents first
//
// An answer's `end` is "stop", "length", "stopped" by the user, "failed", or "" if it was never seen to end.

export const VERSION = 1;
const TITLE_LENGTH = 60;

// crypto.randomUUID needs a secure context.
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function newConversation(settings) {
  const empty = { title: "", updated: Date.now(), model: "", system: "", sampling: {}, thinking: "", leaf: null };
  return { ...empty, ...settings, version: VERSION, id: newId(), messages: [] };
}

export function append(conversation, parent, role, content) {
  const message = { id: newId(), parent, role, content };
  conversation.messages.push(message);
  conversation.leaf = message.id;
  conversation.updated = Date.now();
  conversation.title ||= [...content.slice(0, 1000).trim().replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("");
  return message;
}

export function pathTo(conversation, id) {
  const byId = new Map(conversation.messages.map((message) => [message.id, message]));
  const path = [];
  for (let message = byId.get(id); message; message = byId.get(message.parent)) path.push(message);
  return path.reverse();
}

export function childrenOf(conversation, id) {
  return conversation.messages.filter((message) => message.parent === id);
}

// Shows this message, and the latest of what followed it.
export function turnTo(conversation, message) {
  for (let next = message; next; next = childrenOf(conversation, next.id).at(-1)) conversation.leaf = next.id;
}

// What the model is sent. Many templates insist on alternating turns, so a question that got no answer joins the next.
export function promptFor(conversation, id) {
  const turns = conversation.system.trim() ? [{ role: "system", content: conversation.system }] : [];
  for (const { role, content } of pathTo(conversation, id).filter((message) => message.content)) {
    if (turns.at(-1)?.role === role) turns.at(-1).content += `\n\n${content}`;
    else turns.push({ role, content });
  }
  return turns;
}

export function matches(conversation, query) {
  const fold = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();
  const text = fold([conversation.title, ...conversation.messages.map((message) => message.content)].join("\n"));
  return fold(query).split(/\s+/).every((word) => text.includes(word));
}

// Whether data from a file is one that the page can show.
export function isSound(data) {
  const isText = (value) => typeof value === "string";
  const areNumbers = (values) => values?.constructor === Object && Object.values(values).every(Number.isFinite);
  const seen = new Set([null]);
  const isMessage = (message) =>
    [message?.id, message?.content].every(isText) &&
    [message.reasoning, message.model, message.end, message.error].every((value) => isText(value ?? "")) &&
    areNumbers(message.stats ?? {}) &&
    ["user", "assistant"].includes(message.role) &&
    seen.has(message.parent) &&
    !seen.has(message.id) &&
    seen.add(message.id);
  return (
    data?.version === VERSION &&
    [data.id, data.title, data.model, data.system, data.thinking].every(isText) &&
    /^\w+$/.test(data.id) &&
    Number.isFinite(data.updated) &&
    areNumbers(data.sampling) &&
    Array.isArray(data.messages) &&
    data.messages.every(isMessage) &&
    seen.has(data.leaf)
  );
}
