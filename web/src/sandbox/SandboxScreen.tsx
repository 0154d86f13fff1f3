// A chat's sandbox. Only the terminal and the files wake it.

import type { VNode } from "preact";
import type { Chat } from "../api/types";
import { BoxState } from "../chat/ChatScreen";
import { redirect } from "../state/route";
import { useLoad } from "../ui/hooks";
import { Icon, type IconName } from "../ui/Icon";
import { Await, Bar, Empty } from "../ui/components";
import { Files } from "./Files";
import { Network } from "./Network";
import { Ports } from "./Ports";
import { Usage } from "./Usage";

function LazyTerminal({ chat }: { chat: Chat }): VNode {
  return (
    <Await on={useLoad(() => import("./Terminal"), [])}>
      {({ Terminal }) => <Terminal sandbox={chat.sandbox} />}
    </Await>
  );
}

const USAGE = ["usage", "Usage", "chart", Usage] as const;
const TABS: (readonly [string, string, IconName, (props: { chat: Chat }) => VNode])[] = [
  USAGE,
  ["terminal", "Terminal", "terminal", LazyTerminal],
  ["files", "Files", "folder", Files],
  ["ports", "Ports", "globe", Ports],
  ["network", "Network", "shield", Network],
];

export function BoxScreen({ chat, tab }: { chat: Chat; tab?: string }): VNode {
  const [current, , , Tab] = TABS.find(([name]) => name === tab) ?? USAGE;
  return (
    <>
      <Bar title="The box" back={`#/chat/${chat.id}`} below={<BoxState chat={chat} />} />
      <div class={current === "terminal" ? "terminal-page" : "page"} key={current}>
        {chat.sandbox_state ? (
          <Tab chat={chat} />
        ) : (
          <Empty icon="box" title={chat.sandbox ? "It has been deleted" : "There is none yet"}>
            <p>The next message makes a new one.</p>
          </Empty>
        )}
      </div>
      <nav class="tabs" aria-label="The box">
        {TABS.map(([name, label, icon]) => (
          <button
            type="button"
            aria-current={name === current && "page"}
            onClick={() => redirect(`#/chat/${chat.id}/box/${name}`)}
          >
            <Icon name={icon} />
            {label}
          </button>
        ))}
      </nav>
    </>
  );
}
