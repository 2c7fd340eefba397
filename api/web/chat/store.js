// The conversations, in memory and in IndexedDB. Tabs tell each other what they have written.

import { redraw } from "../lib/dom.js";
import { notify } from "../lib/notices.js";
import { VERSION } from "./conversation.js";

const STORE = "conversations";
const UNSAVED = "This browser could not store your conversations. Export them before you close the page.";
const tabs = new BroadcastChannel("hearth");
const SILENT_TAB_MS = 5000;
const heardAt = new Map(); // by conversation id, from a tab that is receiving an answer
let database = null;

export const conversations = new Map();
export const writing = new Map(); // the answer that this tab is receiving, by conversation id

const resultOf = (request) =>
  new Promise((resolve, reject) => Object.assign(request, { onsuccess: () => resolve(request.result), onerror: reject }));

export async function open() {
  try {
    const request = indexedDB.open("hearth", 1);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: "id" });
    database = await resultOf(request);
    const stored = await resultOf(database.transaction(STORE).objectStore(STORE).getAll());
    for (const one of stored.filter(({ version }) => version === VERSION)) conversations.set(one.id, one);
    if (conversations.size < stored.length) notify("Some conversations are from a newer Hearth. Upgrade this node to see them.");
  } catch {
    notify(UNSAVED, { problem: true });
  }
}

export function save(conversation) {
  conversations.set(conversation.id, conversation);
  write(conversation.id, (store) => store.put(conversation));
}

export function remove(id) {
  conversations.delete(id);
  writing.get(id)?.controller.abort();
  write(id, (store) => store.delete(id));
}

function write(id, change) {
  tabs.postMessage({ id, stored: conversations.get(id), isWriting: writing.has(id) });
  redraw();
  try {
    const transaction = database.transaction(STORE, "readwrite");
    transaction.onabort = () => notify(UNSAVED, { problem: true });
    change(transaction.objectStore(STORE));
    transaction.commit?.(); // the page may be about to close
  } catch {
    notify(UNSAVED, { problem: true });
  }
}

// `stored` is absent if the conversation was deleted.
tabs.onmessage = ({ data: { id, stored, isWriting } }) => {
  const own = conversations.get(id);
  heardAt.set(id, isWriting ? Date.now() : 0);
  if (!stored) {
    if (writing.has(id) && own) remove(id); // again, in case this tab has just saved it
    conversations.delete(id);
  } else if (own && writing.has(id)) {
    const known = new Set(own.messages.map((message) => message.id));
    const messages = [...own.messages, ...stored.messages.filter((message) => !known.has(message.id))];
    Object.assign(own, stored, { messages, leaf: own.leaf });
  } else if (stored.version === VERSION) {
    conversations.set(id, Object.assign(own ?? {}, stored));
  }
  redraw();
};

export const isWrittenElsewhere = (id) => Date.now() - heardAt.get(id) < SILENT_TAB_MS;
