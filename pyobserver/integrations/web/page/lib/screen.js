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
  const growing = [...root.querySelectorAll(".follows")];
  const followed = growing.filter(isAtEnd);
  patch(root, [describe()]);
  const opened = [...root.querySelectorAll(".follows.from-end")].filter((pane) => !growing.includes(pane));
  for (const pane of [...followed, ...opened]) pane.scrollTop = pane.scrollHeight;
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

// A reader at the end of a growing text is taken along with it. Unless the pane is `from-end`,
// they must have scrolled there.
function isAtEnd(pane) {
  const below = pane.scrollHeight - pane.scrollTop - pane.clientHeight;
  return (pane.scrollTop > 0 || pane.matches(".from-end")) && below < 4 && !holdsSelection(pane);
}
