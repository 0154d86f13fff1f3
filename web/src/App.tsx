// The root component: it loads the session, and lays out the list of chats beside the screen.

import type { VNode } from "preact";
import { useEffect } from "preact/hooks";
import { AGENTS_PATH, getJson, signedOut } from "./api/http";
import { backOff, onResume } from "./api/retry";
import type { Agent } from "./api/types";
import { BrowserRouter, Router } from "./Router";
import { Inbox } from "./screens/Inbox";
import { Pair } from "./screens/Pair";
import { chats, chatsAreFresh, followChats, isUnread, online } from "./state/inbox";
import { flushOutbox } from "./state/outbox";
import { renewPush, syncNotifications } from "./state/push";
import { redirect, route } from "./state/route";
import { loadCachedSession, loadSession, reportPresence, session, visible } from "./state/session";
import { Loading } from "./ui/components";
import { useAbortableEffect } from "./ui/hooks";

/** Shows the cached session at once, then asks the server until it answers. */
async function startSession(stop: AbortSignal): Promise<void> {
  await loadCachedSession();
  for (let failures = 0; !stop.aborted && !signedOut.value; failures++) {
    try {
      await loadSession();
      online.value = true;
      return;
    } catch {
      online.value = false;
    }
    await backOff(failures);
  }
}

/** Takes a user who has made no agent yet straight to making one. */
async function redirectFirstVisit(): Promise<void> {
  const agents = await getJson<Agent[]>(AGENTS_PATH).catch(() => undefined);
  const hasOnlyShellAgent = agents?.length === 1;
  if (hasOnlyShellAgent && route.value.length === 0) redirect("#/setup");
}

/** Keeps the page's title, the app's badge and the notifications in step with the unread chats. */
function useUnreadIndicators(): void {
  const unreadIds = (chats.value ?? []).filter(isUnread).map(({ id }) => id);
  useEffect(() => {
    document.title = unreadIds.length > 0 ? `(${unreadIds.length}) dormouse` : "dormouse";
    if (chatsAreFresh.value && visible.value) void syncNotifications(unreadIds);
  }, [unreadIds.join(), chatsAreFresh.value]);
}

function SignedIn(): VNode {
  useAbortableEffect((stop) => {
    reportPresence(stop);
    onResume(() => void flushOutbox(), stop);
    return Promise.all([followChats(stop), flushOutbox(), renewPush()]);
  }, []);
  useEffect(() => {
    if (chatsAreFresh.value && chats.value?.length === 0) void redirectFirstVisit();
  }, [chatsAreFresh.value]);
  useUnreadIndicators();

  const [, openChatId] = route.value;
  return (
    <div class={route.value.length > 0 ? "panes deep" : "panes"}>
      <nav class="pane pane-list" aria-label="Chats">
        <Inbox openChatId={openChatId} />
      </nav>
      <main class="pane pane-main">
        <Router />
      </main>
    </div>
  );
}

export function App(): VNode {
  useAbortableEffect(startSession, []);

  // Vault links and pairing links work without a session.
  const [section, token] = route.value;
  if (section === "vault" && token)
    return <BrowserRouter key={token} section={section} id={token} />;
  if (section === "pair") return <Pair token={token} />;

  if (signedOut.value) return <Pair />;
  if (session.value) return <SignedIn />;
  return (
    <main class="welcome">
      <Loading>{online.value ? "Loading…" : "Waiting for the server…"}</Loading>
    </main>
  );
}
