// Builds elements and formats values. Whatever an event holds enters the page as a text node.

const byId = (id) => document.getElementById(id);

function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child != null && child !== ""));
  return node;
}

// Writing the same text again would clear the reader's selection.
function setText(node, text) {
  const held = node.firstChild;
  if (!held) node.append(text);
  else if (held.data === text) return;
  else if (text.startsWith(held.data)) held.appendData(text.slice(held.length));
  else held.data = text;
}

// Keeps one node for each item, so that focus, selection and open details survive a redraw.
function syncChildren(parent, items, make, update) {
  const old = new Map([...parent.children].map((node) => [node.item, node]));
  const wanted = new Set(items);
  for (const [item, node] of old) if (!wanted.has(item)) node.remove();
  let next = parent.firstElementChild;
  for (const item of items) {
    const node = old.get(item) ?? Object.assign(make(item), { item });
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
    update?.(node, item);
  }
}

function redrawIfChanged(node, state, draw) {
  const key = JSON.stringify(state);
  if (node.drawn === key) return;
  node.drawn = key;
  node.replaceChildren(...draw(...state).filter(Boolean));
}

const pill = (text, tone) => el("span", `pill ${tone}`, text);
const dotted = (...parts) => parts.filter(Boolean).join(" · ");
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;
const inUtc = (style) => {
  const { format } = new Intl.DateTimeFormat("en-GB", { ...style, timeStyle: "medium", timeZone: "UTC" });
  return (time) => `${format(time)}Z`;
};
const clock = inUtc({});
const calendar = inUtc({ dateStyle: "medium" });

function duration(ms) {
  if (!Number.isFinite(ms)) return "";
  if (ms < 999.5) return `${ms < 10 ? Math.max(ms, 0).toFixed(1) : Math.round(ms)} ms`;
  if (ms < 60e3) return `${(ms / 1e3).toFixed(1)} s`;
  return ms < 3600e3 ? `${(ms / 60e3).toFixed(1)} min` : `${(ms / 3600e3).toFixed(1)} h`;
}
