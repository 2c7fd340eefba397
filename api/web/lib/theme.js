import { redraw } from "./dom.js";
import { iconButton } from "./icons.js";
import { prefs } from "./prefs.js";

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const systemTheme = () => (systemIsDark.matches ? "dark" : "light");
systemIsDark.addEventListener("change", applyTheme);

export function applyTheme() {
  document.documentElement.dataset.theme = prefs.get("theme") || systemTheme();
  redraw();
}

// Choosing what the system has means following the system again.
export function themeButton() {
  const other = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  return iconButton(other, `Use the ${other} theme`, () => {
    prefs.set("theme", other === systemTheme() ? "" : other);
    applyTheme();
  });
}
