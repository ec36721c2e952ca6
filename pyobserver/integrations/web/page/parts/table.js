// A table from a description of its columns.

import { h, holdsSelection } from "../lib/dom.js";

// Arrow keys go from row to row, as Tab does from link to link.
function stepThroughRows(event) {
  const side = { ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key];
  const target = side && event.target.closest("tr")[side]?.querySelector("a, button");
  if (!target) return;
  event.preventDefault();
  target.focus();
}

// A click anywhere in a row is one on its main link, unless it selects text.
function clickMainLink({ target, currentTarget }) {
  if (target.closest("a, button") || holdsSelection(currentTarget)) return;
  currentTarget.querySelector(".main-link")?.click();
}

// A column is [heading, class, cell(item)]. `below(item)` may add a row as wide as the table.
export function table(label, columns, items, { keyOf, isChosen, below } = {}) {
  const row = (item) => {
    const [key, extra] = [keyOf?.(item), below?.(item)];
    return [
      h("tr", { key, class: isChosen?.(item) && "chosen", onclick: clickMainLink },
        columns.map(([, kind, cell]) => h("td", { class: kind }, cell(item)))),
      extra && h("tr.below", { key }, h("td", extra)),
    ];
  };
  return h("table", { "aria-label": label },
    h("thead", h("tr", columns.map(([name, kind]) => h("th", { scope: "col", class: kind }, name)))),
    h("tbody", { onkeydown: stepThroughRows }, items.map(row)));
}
