// The entry point: it loads the styles, starts the service worker and renders the app.

import { render } from "preact";
import { App } from "./App";
import { startServiceWorker } from "./state/push";
import "./styles/base.css";
import "./styles/components.css";
import "./styles/screens.css";
import "./styles/chat.css";
import "./styles/sandbox.css";
import "./styles/browser.css";

// Safari lays its keyboard over the page rather than making the page shorter.
visualViewport?.addEventListener("resize", () => {
  if (visualViewport?.scale !== 1) return;
  document.documentElement.style.setProperty("--height", `${visualViewport.height}px`);
  scrollTo(0, 0);
});

startServiceWorker();
render(<App />, document.getElementById("app") ?? document.body);
