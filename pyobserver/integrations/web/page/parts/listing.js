// One page of a list that is newest first, with its count and the links to other pages.

import { address, linkWith, toQuery } from "../lib/address.js";
import { get, paramsOf, withParams } from "../lib/api.js";
import { h, holdsSelection } from "../lib/dom.js";
import { count, counted } from "../lib/format.js";
import { resource } from "../lib/resources.js";
import { redraw } from "../lib/screen.js";
import { asParams, isFiltered } from "./filters.js";
import { empty, waitingFor } from "./notices.js";

const PAGE_SIZE = 50;

function isInUse() {
  const rows = document.querySelector(".rows");
  const isPointedAt = matchMedia("(hover)").matches && rows?.matches(":hover");
  return rows && (rows.scrollTop > 0 || isPointedAt || rows.querySelector(":focus-visible") || holdsSelection(rows));
}

// Follows the search until it has filled a page. Only its first round is shown while it goes on.
async function search(url, listed) {
  const isFirst = !listed.data;
  const found = { items: [], total: null, searched: 0, more: url };
  while (found.more && found.items.length < PAGE_SIZE) {
    const page = await get(withParams(found.more, { limit: PAGE_SIZE - found.items.length }), listed.signal);
    found.items = [...found.items, ...page.items];
    [found.more, found.searched] = [page.more, found.searched + page.searched];
    if (isFirst) listed.data = { ...found, isSearching: true };
    redraw();
  }
  return found;
}

// While the reader is in the list, its rows are renewed but newer ones do not push them away.
async function load(path, filters, timeOf, listed) {
  const read = (changes) => {
    const url = path + toQuery({ ...asParams(filters), ...changes });
    return filters.search?.trim() ? search(url, listed) : get(url, listed.signal);
  };
  const top = listed.data?.items[0];
  const fresh = await read();
  if (!top || !fresh.items.length || timeOf(fresh.items[0]) <= timeOf(top) || !isInUse()) return fresh;
  return { ...(await read({ until: timeOf(top) + 0.001 })), total: fresh.total, hasNewer: true };
}

function summary({ items, total, searched, isSearching, more }, noun) {
  if (total === items.length) return counted(total, noun);
  if (total != null) return `${count(items.length)} of ${counted(total, noun)}`;
  const state = isSearching ? "searching…" : more && "more to search";
  return [`${count(items.length)} found in ${counted(searched, noun)}`, state].filter(Boolean).join(", ");
}

function showNewer(listed) {
  listed.data = null;
  listed.expire({ atOnce: true });
  redraw();
}

function pageLink(label, before, isEnabled) {
  return h("a.button", { href: linkWith({ before }), "aria-disabled": !isEnabled, onclick: () => isEnabled }, label);
}

// `show(items)` draws the rows, and `timeOf(item)` is the time by which the server orders them.
// `action` is a further control for the foot of the list.
export function listing({ path, names, noun, timeOf, show, whenNone, action }) {
  const filters = address.pick([...names, "before"]);
  const name = path + toQuery(filters);
  const listed = resource(`list ${name}`, { load: (self) => load(path, filters, timeOf, self) });
  const page = listed.data;
  const older = page?.more && !page.isSearching && paramsOf(page.more).before;
  const none = () => {
    if (page.isSearching) return empty("Searching…");
    return isFiltered([...names, "before"]) ? empty(`No ${noun} matches`, "Change or clear the filters.") : whenNone;
  };
  return h("div.listing.card", { tabindex: -1 },
    h("div.rows", { key: name }, !page ? waitingFor(listed) : page.items.length ? show(page.items) : none()),
    h("div.pager",
      h("p.summary", page && summary(page, noun)),
      page?.hasNewer && h("button.primary", { onclick: () => showNewer(listed) }, "Show newer"),
      action,
      pageLink("Newest", "", Boolean(filters.before)),
      pageLink("Older", older || filters.before, Boolean(older))));
}
