// Starts the page: it is drawn from the address and from the server's answers, and from little else.

import { address, onNavigation } from "./lib/address.js";
import { forgetOpened } from "./lib/opened.js";
import { dropUnused } from "./lib/resources.js";
import { drawNow, mount } from "./lib/screen.js";
import { server, watchServer } from "./lib/server.js";
import { shell, viewName, waitingCalls } from "./views/shell.js";

const placeOf = () => `${address.view} ${address.get("run")}`;
let place = placeOf();

mount(document.getElementById("app"), () => {
  const page = shell();
  const waiting = waitingCalls() ? `(${waitingCalls()}) ` : "";
  dropUnused();
  document.title = waiting + [viewName(), server.status?.title, "pyobserver"].filter(Boolean).join(" · ");
  return page;
});

onNavigation(() => {
  if (place !== placeOf()) forgetOpened();
  place = placeOf();
  drawNow();
});

drawNow();
watchServer();
