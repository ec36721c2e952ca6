// Draws the page when something has changed, and looks after focus and scroll meanwhile.

import { holdsSelection, patch } from "./dom.js";

const FRAME_MS = 30;
let root, describe, timer, wantedFocus, selected;

export function mount(element, describePage) {
  [root, describe] = [element, describePage];
}

export function redraw() {
  timer ??= setTimeout(drawNow, FRAME_MS);
}

export function drawNow() {
  clearTimeout(timer);
  timer = null;
  const focused = document.activeElement;
  const around = [focused.closest("[tabindex='-1']"), focused.closest("main")];
  const followed = [...root.querySelectorAll(".follows")].filter(isAtEnd);
  patch(root, [describe()]);
  for (const pane of followed) pane.scrollTop = pane.scrollHeight;
  if (focused !== document.activeElement) {
    [focused, ...around].find((node) => node?.isConnected)?.focus({ preventScroll: true });
  }
  const nowSelected = root.querySelector("[aria-selected=true]");
  if (nowSelected !== selected) nowSelected?.scrollIntoView({ block: "nearest" });
  selected = nowSelected;
  if (wantedFocus) root.querySelector(wantedFocus)?.focus();
  wantedFocus = null;
}

// Moves the focus once the page has been drawn again.
export function focusNext(selector) {
  wantedFocus = selector;
  redraw();
}

// Only a reader who has scrolled to the end of a growing text is taken along with it.
function isAtEnd(pane) {
  const below = pane.scrollHeight - pane.scrollTop - pane.clientHeight;
  return pane.scrollTop > 0 && below < 4 && !holdsSelection(pane);
}
