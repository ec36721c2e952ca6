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

function figures(title, points, lines, format, linkOf) {
  return table(title, [
    [`From (${ZONE})`, "", ({ at }) => (linkOf ? h("a", { href: linkOf(at) }, time(at)) : time(at))],
    ...lines.map(({ name, of }) => [name, "number", (point) => format(of(point))]),
  ], points);
}

// Each of `lines` is {name, tone, of(sums)}. They are stacked as bars, or else drawn as dots.
// `legend` has [name, value] pairs to show in place of the totals, and `isListed` picks the table's points.
export function chart(title, { points, step_ms, total }, lines, options) {
  const { format, axis = format, isStacked = true, leadsToRuns = true, isListed = (point) => point.runs } = options;
  const linkOf = leadsToRuns && ((at) => runsOfStep(at, step_ms));
  const rows = points.map((point) => lines.map(({ of }) => of(point)));
  const peak = Math.max(0, ...(isStacked ? rows.map(sum) : rows.flat()));
  const top = topFor(peak || 1);
  const pointer = whileShown(`pointer over ${options.kind ?? "plots"}`, () => ({ at: null }));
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
      class: at === pointer.at && "is-read", onmouseenter: pointAt(at), onclick: linkOf ? () => go(linkOf(at)) : null,
    }, marks(rows[index], lines, top, isStacked));
  const legend = (!read && options.legend) || lines.map(({ name, tone, of }) => [name, of(read ?? total), tone]);
  const ends = points.length ? [points[0].at, points.at(-1).at + step_ms] : [];
  return h("section.chart.card", { class: options.kind, "aria-label": title },
    h("header", h("h2", title), h("span.muted", read ? time(read.at) : options.note ?? `Each step is ${step}`),
      h("button.link", { "aria-expanded": open, onclick: () => setOpen(title, !open) }, "Table")),
    h("ul.legend", legend.map(([name, value, tone]) =>
      h("li", tone && h("i", { class: tone }), `${name} `, h("b", format(value))))),
    h("div.plot", { role: "img", "aria-label": description },
      h("div.y-axis", [top, top / 2, 0].map((value) => h("span", isKnown && axis(value)))),
      h("div.steps", { onmouseleave: pointAt(null) }, isKnown ? points.map(column) : h("p.muted", "Unknown")),
      h("div.x-axis", ends.map((at) => h("span", time(at))))),
    open && h("div.figures", { tabindex: linkOf ? null : 0 },
      figures(title, points.filter(isListed), lines, format, linkOf)));
}
