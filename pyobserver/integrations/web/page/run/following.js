// Following the newest run. The server says which that is, and the address is kept on it.

import { address, go, linkWith, toQuery } from "../lib/address.js";
import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { resource } from "../lib/resources.js";
import { focusNext } from "../lib/screen.js";
import { asParams, RUN_FILTERS } from "../parts/filters.js";

export const isFollowing = () => Boolean(address.get("follow"));

// After a reload, the run that was being followed is known only from the address.
const followedAtLoad = isFollowing() ? address.get("run") : undefined;

// The run's pane is made anew, so a focus that was in it, or on the button, is carried over.
function show(run) {
  const focused = [".follow", ".run"].find((selector) => document.activeElement.closest(selector));
  if (focused) focusNext(focused);
  go(linkWith({ run: run.key, at: "", follow: 1 }), { replace: true });
}

// Call it in each drawing of the runs.
export function keepFollowing() {
  if (!isFollowing()) return;
  const filters = address.pick([...RUN_FILTERS, "id"]);
  const load = async ({ data: before, signal }) => {
    const shown = before?.run?.key ?? followedAtLoad;
    const answer = await get(`api/follow${toQuery({ ...asParams(filters), shown })}`, signal);
    if (!signal.aborted && answer.run && answer.run.key !== address.get("run")) show(answer.run);
    return answer;
  };
  resource(`follow ${toQuery(filters)}`, { load });
}

export function followButton() {
  const onclick = () => go(linkWith(isFollowing() ? { follow: "" } : { follow: 1, at: "", before: "" }));
  return h("button.follow", { "aria-pressed": isFollowing(), onclick }, "Follow newest");
}
