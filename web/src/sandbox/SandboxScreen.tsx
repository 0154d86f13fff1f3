// A chat's sandbox, which the app calls its box. Only the terminal and the files wake it.

import type { VNode } from "preact";
import type { Chat } from "../api/types";
import { SandboxStatus } from "../chat/SandboxStatus";
import { redirect } from "../state/route";
import { Await, EmptyState, TopBar } from "../ui/components";
import { useLoad } from "../ui/hooks";
import { Icon, type IconName } from "../ui/Icon";
import { Files } from "./Files";
import { Network } from "./Network";
import { Ports } from "./Ports";
import { Usage } from "./Usage";

interface Tab {
  /** The tab's name in the route. */
  name: string;
  label: string;
  icon: IconName;
  Content: (props: { chat: Chat }) => VNode;
}

function LazyTerminal({ chat }: { chat: Chat }): VNode {
  const module = useLoad(() => import("./Terminal"), []);
  return <Await on={module}>{({ Terminal }) => <Terminal sandbox={chat.sandbox} />}</Await>;
}

const DEFAULT_TAB: Tab = { name: "usage", label: "Usage", icon: "chart", Content: Usage };
const TABS: Tab[] = [
  DEFAULT_TAB,
  { name: "terminal", label: "Terminal", icon: "terminal", Content: LazyTerminal },
  { name: "files", label: "Files", icon: "folder", Content: Files },
  { name: "ports", label: "Ports", icon: "globe", Content: Ports },
  { name: "network", label: "Network", icon: "shield", Content: Network },
];

function NoSandbox({ chat }: { chat: Chat }): VNode {
  return (
    <EmptyState icon="box" title={chat.sandbox ? "It has been deleted" : "There is none yet"}>
      <p>The next message makes a new one.</p>
    </EmptyState>
  );
}

export function SandboxScreen({ chat, tabName }: { chat: Chat; tabName?: string }): VNode {
  const current = TABS.find(({ name }) => name === tabName) ?? DEFAULT_TAB;
  return (
    <>
      <TopBar title="The box" back={`#/chat/${chat.id}`} subtitle={<SandboxStatus chat={chat} />} />
      <div class={current.name === "terminal" ? "terminal-page" : "page"} key={current.name}>
        {chat.sandbox_state ? <current.Content chat={chat} /> : <NoSandbox chat={chat} />}
      </div>
      <nav class="tabs" aria-label="The box">
        {TABS.map((tab) => (
          <button
            type="button"
            aria-current={tab === current && "page"}
            onClick={() => redirect(`#/chat/${chat.id}/box/${tab.name}`)}
          >
            <Icon name={tab.icon} />
            {tab.label}
          </button>
        ))}
      </nav>
    </>
  );
}
