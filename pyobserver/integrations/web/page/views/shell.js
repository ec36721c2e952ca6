// What surrounds every view: the navigation, the server's state, and what was lost.

import { address, linkTo } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { counted, ZONE } from "../lib/format.js";
import { resource } from "../lib/resources.js";
import { focusNext } from "../lib/screen.js";
import { server } from "../lib/server.js";
import { token } from "../lib/token.js";
import { RUN_FILTERS } from "../parts/filters.js";
import { badge, dotted, empty, notice } from "../parts/notices.js";
import { inline } from "../parts/text.js";
import { approvals, pending } from "./approvals.js";
import { audit } from "./audit.js";
import { lag } from "./lag.js";
import { plots } from "./plots.js";
import { runs } from "./runs.js";
import { sessions } from "./sessions.js";
import { signIn } from "./sign-in.js";

const VIEWS = new Map(Object.entries({
  runs: { name: "Runs", show: runs, sharesFilters: true },
  sessions: { name: "Sessions", show: sessions, sharesFilters: true },
  plots: { name: "Plots", show: plots, sharesFilters: true },
  audit: { name: "Audit", show: audit },
  lag: { name: "Lag", show: lag },
  approvals: { name: "Approvals", show: approvals, needsControl: true },
}));
const NO_VIEW = { name: "Not found", show: () => empty("There is no such view", "Choose one above.") };

const current = () => VIEWS.get(address.view) ?? NO_VIEW;
export const viewName = () => current().name;

export const waitingCalls = () => (server.status?.control && !token.isRefused && pending().data?.items.length) || 0;

function tab([id, view]) {
  if (view.needsControl && !server.status?.control) return null;
  const filters = view.sharesFilters && current().sharesFilters ? address.pick(RUN_FILTERS) : {};
  const waiting = view.needsControl && waitingCalls();
  return h("a", { href: linkTo(id, filters), "aria-current": view === current() ? "page" : null },
    view.name, waiting > 0 && [" ", h("span.count", waiting)]);
}

function connection({ status, error }) {
  if (error) return badge("reconnecting", "warn");
  if (!status) return badge("connecting");
  if (status.indexing) return badge("indexing", "live");
  return status.ended ? badge("source ended") : badge("connected", "good");
}

function warnings({ status, error }) {
  const lostProducers = resource("api/stats").data?.lost_producers;
  const losses = dotted(
    status?.missed > 0 && `${counted(status.missed, "event")} missed`,
    lostProducers > 0 && `${counted(lostProducers, "producer")} lost`,
    status?.damaged > 0 && `${counted(status.damaged, "damaged line")} skipped`,
    status?.let_go > 0 && `${counted(status.let_go, "older run")} no longer held`,
    status?.calls_let_go > 0 && `${counted(status.calls_let_go, "older call")} no longer held`,
  );
  return h("div.warnings", { role: "status" },
    error && notice("warn", `${error.message} What you see may be out of date.`),
    status?.error && notice("bad", inline(status.error)),
    status?.indexing && notice("live", "The source is still being read, so lists and totals are growing."),
    losses.length > 0 && h("p.notice.warn.losses", losses));
}

export function shell() {
  const brand = h("p.brand", "pyobserver");
  if (token.isRefused) return [h("header.top", brand), h("main", { tabindex: -1 }, signIn())];
  return [
    h("header.top",
      h("button.skip", { onclick: () => focusNext("main") }, "Skip to the content"),
      brand,
      h("p.source", inline(server.status?.title)),
      h("nav", { "aria-label": "Views" }, [...VIEWS].map(tab)),
      h("p.zone", `Times in ${ZONE}`),
      h("p.connection", { role: "status" }, connection(server))),
    warnings(server),
    h("main", { key: address.view, class: VIEWS.has(address.view) && address.view, tabindex: -1 },
      h("h1.unseen", viewName()), current().show()),
  ];
}
