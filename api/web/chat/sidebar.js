// The views, and the list of conversations.

import { showDialog, showForm } from "../lib/dialog.js";
import { h, redraw } from "../lib/dom.js";
import { icon, iconButton } from "../lib/icons.js";
import { notify } from "../lib/notices.js";
import { themeButton } from "../lib/theme.js";
import { matches } from "./conversation.js";
import { chooseImport, exportJson, exportMarkdown } from "./files.js";
import { conversations, remove, save, writing } from "./store.js";
import { current } from "./view.js";

const AGES = [[0, "Today"], [1, "Yesterday"], [7, "This week"], [Infinity, "Earlier"]];
let query = "";

export function sidebar(view, closeDrawer) {
  const link = (href, name, label, here) => h("a", { href, "aria-current": here && "page" }, icon(name), label);
  const search = (event) => {
    query = event.target.value;
    redraw();
  };
  return h("nav", { class: "sidebar", "aria-label": "Hearth", onclick: (event) => event.target.closest("a") && closeDrawer() },
    h("div", { class: "brand" }, h("img", { src: "/web/icon.svg", alt: "", width: 22, height: 22 }), h("span", { class: "grow" }, "Hearth"), themeButton()),
    link("#chat/new", "plus", "New chat", view === "chat" && !conversations.has(current().id)),
    link("#models", "models", "Models", view === "models"),
    link("#cluster", "cluster", "Cluster", view === "cluster"),
    h("input", { type: "search", placeholder: "Search chats", "aria-label": "Search chats", value: query, oninput: search }),
    h("div", { class: "chats" }, list(view === "chat" && current().id)),
    h("div", { class: "row" },
      h("button", { class: "quiet", onclick: chooseImport }, "Import"),
      h("button", { class: "quiet", disabled: !conversations.size, onclick: () => exportJson("Hearth chats", [...conversations.values()]) }, "Export all")));
}

function list(openId) {
  const found = [...conversations.values()].filter((one) => !query || matches(one, query)).sort((a, b) => b.updated - a.updated);
  if (!found.length) return h("p", { class: "soft" }, query ? "No chat has those words." : "Your chats are kept in this browser.");
  const midnight = new Date().setHours(0, 0, 0, 0);
  const ageOf = (one) => AGES.find(([days]) => one.updated >= midnight - days * 86_400_000)[1];
  return AGES.map(([, age]) => [age, found.filter((one) => ageOf(one) === age)])
    .filter(([, group]) => group.length)
    .map(([age, group]) => h("div", { key: age }, h("h2", null, age), h("ul", null, group.map((one) => row(one, one.id === openId)))));
}

function row(conversation, isOpen) {
  return h("li", { key: conversation.id },
    h("a", { href: `#chat/${conversation.id}`, "aria-current": isOpen && "page" },
      writing.has(conversation.id) && h("span", { class: "dot loading" }),
      h("bdi", null, conversation.title)),
    iconButton("more", "Chat options", () => showOptions(conversation)));
}

function showOptions(conversation) {
  const actions = {
    Rename: rename,
    "Export as Markdown": exportMarkdown,
    "Export as JSON": () => exportJson(conversation.title, [conversation]),
    Delete: discard,
  };
  showDialog(conversation.title, (close) =>
    Object.entries(actions).map(([label, act]) => h("button", { onclick: () => { close(); act(conversation); } }, label)));
}

function rename(conversation) {
  const field = h("label", null, "Title", h("input", { name: "title", value: conversation.title, required: true, maxlength: 200 }));
  showForm("Rename chat", field, "Rename", ({ title }) => save(Object.assign(conversation, { title: title.trim() || conversation.title })));
}

function discard(conversation) {
  const wasShown = current() === conversation && Boolean(document.getElementById("log"));
  const undo = () => {
    save(conversation);
    if (wasShown) location.hash = `chat/${conversation.id}`;
  };
  if (wasShown) location.hash = "chat/new";
  remove(conversation.id);
  notify(`Deleted “${conversation.title}”.`, { action: ["Undo", undo] });
}
