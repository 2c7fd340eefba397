// Which node holds which layers. Names come from other machines, so they are only ever set as text.

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

export function clusterView({ nodes, models, nearby }) {
  const members = nodes.map((node) => `${node.name} (${(node.memory_bytes / 1e9).toFixed(1)} GB)`);
  return [
    element("p", `Nodes: ${members.join(", ")}`),
    ...nearby.map((other) => element("p", `Nearby: ${other.name}, ${other.reason}`)),
    ...models.flatMap(modelView),
  ];
}

function modelView(model) {
  const stages = element("ol", "", "stages");
  for (const { name, pool, layers: [first, end] } of model.stages) {
    const stage = element("li", `${name}${pool === "cpu" ? "" : ` (${pool})`}: layers ${first}–${end - 1}`);
    stage.style.flexGrow = end - first;
    stages.append(stage);
  }
  return [element("p", `${model.id}, ${model.state}: ${model.reason}`), stages];
}
