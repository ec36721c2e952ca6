// Remembers what the reader has unfolded, until they go to another view or run.

import { drawNow } from "./screen.js";

const choices = new Map();

export const isOpen = (name, atFirst = false) => choices.get(name) ?? atFirst;
export const keepOpen = (name) => choices.set(name, true);
export const forgetOpened = () => choices.clear();

export function setOpen(name, open) {
  choices.set(name, open);
  drawNow();
}
