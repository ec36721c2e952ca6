// A long list inside a run, whose later pages are fetched on request.

import { withParams } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { isOpen, setOpen } from "../lib/opened.js";
import { resource } from "../lib/resources.js";
import { failure } from "./notices.js";

const LARGEST_PAGE = 1000;

// The items of a Page, with those of the pages after it if the reader has asked for them.
export function itemsOf(page) {
  let { items, more } = page;
  while (more && isOpen(page.more)) {
    const { data, error } = resource(withParams(more, { limit: LARGEST_PAGE }));
    if (!data) return { items, more, error };
    [items, more] = [[...items, ...data.items], data.more];
  }
  return { items, more };
}

export const showAllLabel = (page, plural) =>
  (isOpen(page.more) ? "Loading…" : `Show all ${count(page.total)} ${plural}`);

export function each(page, plural, show) {
  if (!page) return null;
  const { items, more, error } = itemsOf(page);
  const button = h("button.link.more", { onclick: () => setOpen(page.more, true) }, showAllLabel(page, plural));
  return [items.map(show), more && button, failure(error)];
}
