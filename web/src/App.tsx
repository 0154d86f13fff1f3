// Chooses the screen. On a wide one, the list of chats stays beside it.

import type { VNode } from "preact";
import { useEffect } from "preact/hooks";
import { get, signedOut } from "./api/http";
import { backOff, onReturn } from "./api/stream";
import type { Agent } from "./api/types";
import { BoxScreen } from "./sandbox/SandboxScreen";
import { ChatScreen } from "./chat/ChatScreen";
import { MemoryScreen } from "./memory/MemoryScreen";
import { Changes } from "./repository/Changes";
import { Automation } from "./screens/Automation";
import { Inbox } from "./screens/Inbox";
import { NewChat } from "./screens/NewChat";
import { Pair } from "./screens/Pair";
import { Settings } from "./screens/Settings";
import { Setup } from "./screens/Setup";
import { chats, followChats, fresh, online } from "./state/inbox";
import { flush } from "./state/outbox";
import { keepNotificationsOf, renewPush } from "./state/push";
import { redirect, route } from "./state/route";
import { loadSession, recallSession, reportPresence, session, visible } from "./state/session";
import { Calls } from "./tools/CallLog";
import { Rules } from "./tools/ToolRules";
import { decoded } from "./ui/format";
import { useLoad, useUntilGone } from "./ui/hooks";
import { Await, Bar, Empty, Waiting } from "./ui/components";

function Browsing({ place, id }: { place: string; id: string }): VNode {
  return (
    <Await on={useLoad(() => import("./browser/screens"), [])}>
      {({ Browsers, Live, Vault, VaultLink }) =>
        place === "live" ? (
          <Live lease={id} />
        ) : place === "browsers" ? (
          <Browsers />
        ) : id ? (
          <VaultLink token={id} />
        ) : (
          <Vault />
        )
      }
    </Await>
  );
}

function LazyDesktop({ id }: { id: string }): VNode {
  return (
    <Await on={useLoad(() => import("./desktop/Desktop"), [])}>
      {({ Desktop }) => <Desktop id={id} />}
    </Await>
  );
}

function Screen(): VNode {
  const [place, id, part, tab] = route.value;
  const chat = chats.value?.find((one) => one.id === id);
  if (place === "settings") return <Settings />;
  if (place === "memory")
    return <MemoryScreen key={route.value.join()} kind={id} what={decoded(part ?? "")} />;
  if (place === "browsers" || place === "vault" || place === "live")
    return <Browsing key={route.value.join()} place={place} id={id ?? ""} />;
  if (place === "desktop" && id) return <LazyDesktop key={id} id={decoded(id)} />;
  if (place === "calls") return <Calls />;
  if (place === "tools" && id) return <Rules key={id} agent={decoded(id)} />;
  if (place === "setup") return <Setup />;
  if (place === "new")
    return <NewChat key={chat?.id} beside={chat} agent={part && decoded(part)} />;
  if (chat?.repository && part === "changes")
    return <Changes key={chat.id} chat={chat} checkout={chat.repository} />;
  if (chat && part === "automation") return <Automation key={chat.id} chat={chat} />;
  if (chat)
    return part === "box" ? (
      <BoxScreen key={chat.id} chat={chat} tab={tab} />
    ) : (
      <ChatScreen key={chat.id} chat={chat} />
    );
  if (!place) return <Empty title="Pick a chat, or start one" />;
  return (
    <>
      <Bar title="Chat" back="#/" />
      {fresh.value ? (
        <Empty icon="alert" title="There is no such chat">
          <p>It may have been deleted.</p>
        </Empty>
      ) : (
        <Waiting />
      )}
    </>
  );
}

function SignedIn(): VNode {
  useUntilGone((gone) => {
    reportPresence(gone);
    onReturn(() => void flush(), gone);
    return Promise.all([followChats(gone), flush(), renewPush()]);
  }, []);

  // A first visit goes straight to making an agent.
  useEffect(() => {
    if (!fresh.value || chats.value?.length !== 0) return;
    get<Agent[]>("/api/v1/agents").then(
      (agents) => agents.length === 1 && route.value.length === 0 && redirect("#/setup"),
      () => undefined,
    );
  }, [fresh.value]);

  const unread =
    chats.value?.filter((chat) => chat.unread && !chat.end_user).map(({ id }) => id) ?? [];
  useEffect(() => {
    document.title = unread.length > 0 ? `(${unread.length}) dormouse` : "dormouse";
    if (fresh.value && visible.value) void keepNotificationsOf(unread);
  }, [unread.join(), fresh.value]);

  return (
    <div class={route.value.length > 0 ? "panes deep" : "panes"}>
      <nav class="pane pane-list" aria-label="Chats">
        <Inbox open={route.value[1]} />
      </nav>
      <main class="pane pane-main">
        <Screen />
      </main>
    </div>
  );
}

export function App(): VNode {
  useUntilGone(async (gone) => {
    await recallSession();
    for (let failures = 0; !gone.aborted && !signedOut.value; failures++) {
      if (
        (online.value = await loadSession().then(
          () => true,
          () => false,
        ))
      )
        return;
      await backOff(failures);
    }
  }, []);
  const [place, token] = route.value;
  if (place === "vault" && token) return <Browsing key={token} place={place} id={token} />;
  if (signedOut.value || place === "pair")
    return <Pair token={place === "pair" ? token : undefined} />;
  return session.value ? (
    <SignedIn />
  ) : (
    <main class="welcome">
      <Waiting>{online.value ? "Loading…" : "Waiting for the server…"}</Waiting>
    </main>
  );
}
