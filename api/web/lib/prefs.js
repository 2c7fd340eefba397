// Small settings, in localStorage. Where a browser denies that, they last until the page is closed.

const PREFIX = "hearth.v1.";
const unsaved = new Map();

export const prefs = {
  get(name) {
    try {
      return unsaved.get(name) ?? localStorage.getItem(PREFIX + name) ?? "";
    } catch {
      return "";
    }
  },
  set(name, value) {
    try {
      localStorage.setItem(PREFIX + name, value);
      unsaved.delete(name);
    } catch {
      unsaved.set(name, value);
    }
  },
};
