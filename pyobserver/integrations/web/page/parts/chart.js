// A plot over time, with the same figures as a table.

import { address, go, linkTo } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { duration, time, ZONE } from "../lib/format.js";
import { isOpen, setOpen } from "../lib/opened.js";
import { whileShown } from "../lib/resources.js";
import { redraw } from "../lib/screen.js";
import { RUN_FILTERS } from "./filters.js";
import { table } from "./table.js";

const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);

// The top of the axis is round, and its half is whole wherever the peak is 1 or more.
function topFor(peak) {
  const unit = 10 ** Math.floor(Math.log10(peak));
  return unit * [2, 4, 6, 8, 10].find((factor) => factor * unit >= peak);
}

const runsOfStep = (at, stepMs) =>
  linkTo("runs", { ...address.pick(RUN_FILTERS), last: "", since: at, until: at + stepMs - 0.001 });

function marks(values, lines, top, isStacked) {
  const percent = (value) => `${(100 * value) / top}%`;
  return values.map((value, index) => (isStacked
    ? value > 0 && h("i.bar", { class: lines[index].tone, style: `height: ${percent(value)}` })
    : value != null && h("i.dot", { class: lines[index].tone, style: `bottom: ${percent(value)}` })));
}

function figures(title, { points, step_ms }, lines, format) {
  return table(title, [
    [`From (${ZONE})`, "", ({ at }) => h("a", { href: runsOfStep(at, step_ms) }, time(at))],
    ...lines.map(({ name, of }) => [name, "number", (point) => format(of(point))]),
  ], points.filter((point) => point.runs));
}

// Each of `lines` is {name, tone, of(sums)}. They are stacked as bars, or else drawn as dots.
export function chart(title, series, lines, { format, axis = format, isStacked = true }) {
  const { points, step_ms, total } = series;
  const rows = points.map((point) => lines.map(({ of }) => of(point)));
  const peak = Math.max(0, ...(isStacked ? rows.map(sum) : rows.flat()));
  const top = topFor(peak || 1);
  const pointer = whileShown("pointer over plots", () => ({ at: null }));
  const pointAt = (at) => () => {
    pointer.at = at;
    redraw();
  };
  const read = points.find(({ at }) => at === pointer.at);
  const [open, step] = [isOpen(title), duration(step_ms).replace(".0", "")];
  const isKnown = lines.some(({ of }) => of(total) != null);
  const description = `${title}, in steps of ${step}. The highest is ${format(isKnown ? peak : null)}.`;
  const column = ({ at }, index) =>
    h("div.step", {
      class: at === pointer.at && "is-read", onmouseenter: pointAt(at), onclick: () => go(runsOfStep(at, step_ms)),
    }, marks(rows[index], lines, top, isStacked));
  return h("section.chart.card", { "aria-label": title },
    h("header", h("h2", title), h("span.muted", read ? time(read.at) : `Each step is ${step}`),
      h("button.link", { "aria-expanded": open, onclick: () => setOpen(title, !open) }, "Table")),
    h("ul.legend", lines.map(({ name, tone, of }) =>
      h("li", h("i", { class: tone }), `${name} `, h("b", format(of(read ?? total)))))),
    h("div.plot", { role: "img", "aria-label": description },
      h("div.y-axis", [top, top / 2, 0].map((value) => h("span", isKnown && axis(value)))),
      h("div.steps", { onmouseleave: pointAt(null) }, isKnown ? points.map(column) : h("p.muted", "Unknown")),
      h("div.x-axis", h("span", time(points[0].at)), h("span", time(points.at(-1).at + step_ms)))),
    open && h("div.figures", figures(title, series, lines, format)));
}
