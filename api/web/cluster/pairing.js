// Pairing. One device shows a code, and it is typed on the other: in its page, or its terminal.

import { call } from "../lib/api.js";
import { showDialog } from "../lib/dialog.js";
import { h, redraw } from "../lib/dom.js";
import { answerDialog, snippet } from "./connect.js";
import { cluster, refreshCluster } from "./state.js";

const NOT_PAIRED = "not paired";

export function nearby() {
  const others = cluster.nearby.filter(({ name, reason }) => reason === NOT_PAIRED || !cluster.lost.some((node) => node.name === name));
  return others.length > 0 && h("section", { class: "stack", "aria-label": "Nearby" }, h("h2", null, "Nearby"),
    h("ul", { class: "stack" }, others.map(({ name, address, reason }) =>
      h("li", { key: address, class: "card row between" },
        h("div", null, h("h3", null, name), h("p", { class: "soft" }, `${address}: ${reason}`)),
        reason === NOT_PAIRED && h("div", { class: "row" },
          h("button", { class: "primary", onclick: showInvite }, "Invite"),
          h("button", { onclick: () => showJoin(address) }, "Join its cluster"))))));
}

export function showInvite() {
  const before = new Set(cluster.nodes.map((node) => node.id));
  answerDialog("Add a device", call("/page/invite", {}), ({ code, expires_in_s: seconds, peers }, close) => {
    const joined = cluster.nodes.find((node) => !before.has(node.id));
    if (joined) return [h("p", { role: "status" }, `${joined.name} has joined.`), h("button", { class: "primary", onclick: close }, "Done")];
    return [
      h("p", null, "Start a node on the other device. On its page, choose Cluster, then Join its cluster, and type:"),
      h("p", { class: "invite" }, code),
      snippet("Or in its terminal", `node join ${code}`),
      h("p", { class: "soft" }, `The code works once, for ${Math.round(seconds / 60)} minutes. If the two do not see each other, add `, h("code", null, `--peer ${peers[0]}`), "."),
      h("button", { onclick: () => { close(); showJoin(""); } }, "I have a code from another device"),
    ];
  });
}

function showJoin(address) {
  const state = { busy: false, problem: "" };
  showDialog("Join another cluster", (close) => {
    const onsubmit = async (event) => {
      event.preventDefault();
      Object.assign(state, { busy: true, problem: "" });
      redraw();
      // Any member may have made the code, so an address is only given where none is in sight.
      await call("/page/join", Object.fromEntries(new FormData(event.target))).then(close, (error) => { state.problem = error.message; });
      state.busy = false;
      refreshCluster();
    };
    return h("form", { class: "stack", onsubmit },
      h("p", null, "Choose Add a device on the other device's page, or run ", h("code", null, "node invite"), ` there. ${cluster.nodes[0]?.name} then leaves the cluster that it is in now.`),
      h("label", null, "Code", h("input", { name: "code", required: true, autocomplete: "off", autocapitalize: "characters", spellcheck: "false" })),
      !address && h("label", null, "Its address, if it is not listed as nearby", h("input", { name: "peer", placeholder: "192.168.1.20:8416", autocapitalize: "off" })),
      state.problem && h("p", { class: "problem", role: "alert" }, state.problem),
      h("button", { class: "primary", disabled: state.busy }, state.busy ? "Joining…" : "Join"));
  });
}
