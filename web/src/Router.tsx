// Chooses the screen for the route. Large screens are loaded when they are first shown.

import type { VNode } from "preact";
import type { Chat } from "./api/types";
import { ChatScreen } from "./chat/ChatScreen";
import { MemoryScreen } from "./memory/MemoryScreen";
import { Changes } from "./repository/Changes";
import { SandboxScreen } from "./sandbox/SandboxScreen";
import { Automation } from "./screens/Automation";
import { NewChat } from "./screens/NewChat";
import { Settings } from "./screens/Settings";
import { Setup } from "./screens/Setup";
import { chats, chatsAreFresh } from "./state/inbox";
import { route } from "./state/route";
import { CallLog } from "./tools/CallLog";
import { ToolRules } from "./tools/ToolRules";
import { Await, EmptyState, Loading, TopBar } from "./ui/components";
import { percentDecode } from "./ui/format";
import { useLoad } from "./ui/hooks";

/** Chooses among the screens of browsers and the vault, which are loaded together. */
export function BrowserRouter({ section, id }: { section: string; id: string }): VNode {
  const screens = useLoad(() => import("./browser/screens"), []);
  return (
    <Await on={screens}>
      {({ Browsers, LiveBrowser, Vault, VaultLink }) => {
        if (section === "live") return <LiveBrowser leaseId={id} />;
        if (section === "browsers") return <Browsers />;
        return id ? <VaultLink token={id} /> : <Vault />;
      }}
    </Await>
  );
}

function LazyDesktop({ sandboxId }: { sandboxId: string }): VNode {
  const module = useLoad(() => import("./desktop/Desktop"), []);
  return <Await on={module}>{({ Desktop }) => <Desktop sandboxId={sandboxId} />}</Await>;
}

function ChatNotFound(): VNode {
  return (
    <>
      <TopBar title="Chat" back="#/" />
      {chatsAreFresh.value ? (
        <EmptyState icon="alert" title="There is no such chat">
          <p>It may have been deleted.</p>
        </EmptyState>
      ) : (
        <Loading />
      )}
    </>
  );
}

/** Chooses the screen for `#/chat/ID/PAGE/TAB`. */
function chatPage(chat: Chat, page?: string, tab?: string): VNode {
  if (page === "changes" && chat.repository) {
    return <Changes key={chat.id} chat={chat} checkout={chat.repository} />;
  }
  if (page === "automation") return <Automation key={chat.id} chat={chat} />;
  if (page === "box") return <SandboxScreen key={chat.id} chat={chat} tabName={tab} />;
  return <ChatScreen key={chat.id} chat={chat} />;
}

export function Router(): VNode {
  const [section, id, page, tab] = route.value;
  const routeKey = route.value.join();
  const chat = chats.value?.find((candidate) => candidate.id === id);

  switch (section) {
    case undefined:
      return <EmptyState title="Pick a chat, or start one" />;
    case "settings":
      return <Settings />;
    case "setup":
      return <Setup />;
    case "calls":
      return <CallLog />;
    case "new":
      return <NewChat key={chat?.id} sibling={chat} agentName={page && percentDecode(page)} />;
    case "memory":
      return <MemoryScreen key={routeKey} view={id} argument={percentDecode(page ?? "")} />;
    case "browsers":
    case "vault":
    case "live":
      return <BrowserRouter key={routeKey} section={section} id={id ?? ""} />;
    case "desktop":
      if (id) return <LazyDesktop key={id} sandboxId={percentDecode(id)} />;
      break;
    case "tools":
      if (id) return <ToolRules key={id} agent={percentDecode(id)} />;
      break;
  }
  return chat ? chatPage(chat, page, tab) : <ChatNotFound />;
}
