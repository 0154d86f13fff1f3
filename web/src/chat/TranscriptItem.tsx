// How each thing in a chat looks.

import type { ComponentChildren, VNode } from "preact";
import { useState } from "preact/hooks";
import { chatPath } from "../api/http";
import type { Chat, ChatFile } from "../api/types";
import { bytes, plain, revealed, when } from "../ui/format";
import { Icon, Spinner } from "../ui/Icon";
import { Detail } from "./Approvals";
import { Patch } from "../ui/Code";
import type { Item, Step, Tool } from "./transcript";
import { Markdown, withOwnLinks } from "./Markdown";

const TOOL_MARKS = {
  running: <Spinner />,
  done: <Icon name="check" />,
  failed: <Icon name="close" />,
  stopped: <Icon name="stop" />,
};

const SENDERS: Record<string, string> = {
  schedule: "Schedule",
  webhook: "Webhook",
  pull_request: "Pull request",
  agent: "Agent",
  tool: "Tool",
};

export function FileChip({ name, size }: { name: string; size: number }): VNode {
  return (
    <span class="file">
      <Icon name="file" />
      <span class="clip">{revealed(name)}</span>
      <small>{bytes(size)}</small>
    </span>
  );
}

function Attachment({ chat, file }: { chat: Chat; file: ChatFile }): VNode {
  const url = `${chatPath(chat.id)}/files/${file.id}?${new URLSearchParams({ name: file.name }).toString()}`;
  return (
    <a class="attachment" href={url} target="_blank">
      {file.image ? (
        <img src={url} alt={file.name} loading="lazy" />
      ) : (
        <FileChip name={file.name} size={file.size} />
      )}
    </a>
  );
}

export function Bubble({
  text,
  footer,
  children,
  isOwn = true,
}: {
  isOwn?: boolean;
  text: string;
  footer: ComponentChildren;
  children: ComponentChildren;
}): VNode {
  return (
    <div class={isOwn ? "mine" : "mine theirs"}>
      {isOwn && <span class="unseen">You: </span>}
      {children}
      {text.trim() && <p class="bubble">{text}</p>}
      <small>{footer}</small>
    </div>
  );
}

/** What is inside is drawn only while it is open. */
export function Folded({
  kind,
  summary,
  inside,
  startsOpen = false,
}: {
  kind: string;
  summary: ComponentChildren;
  inside: () => ComponentChildren;
  startsOpen?: boolean;
}): VNode {
  const [open, setOpen] = useState(startsOpen);
  return (
    <details
      open={open}
      class={`folded ${kind}`}
      onToggle={(event) => setOpen(event.currentTarget.open)}
    >
      <summary>
        {summary}
        <Icon name="next" />
      </summary>
      {open && <div class="folded-inside">{inside()}</div>}
    </details>
  );
}

function inputOf({ input }: Tool): string {
  const command = (input as { command?: unknown } | null)?.command ?? input;
  return typeof command === "string"
    ? command
    : command === null
      ? ""
      : JSON.stringify(command, null, 2);
}

function ToolCall({ tool }: { tool: Tool }): VNode {
  const count = (mark: string): number =>
    tool.diffs.flatMap(({ patch }) => patch.split("\n")).filter((line) => line.startsWith(mark))
      .length;
  const summary = (
    <>
      {TOOL_MARKS[tool.status]}
      <span class="clip">{tool.title}</span>
      <span class="unseen">, {tool.status}</span>
      {tool.diffs.length > 0 && (
        <small class="counts">
          <ins>+{count("+")}</ins> <del>−{count("-")}</del>
        </small>
      )}
    </>
  );
  const inside = (): VNode => (
    <>
      {tool.diffs.map(({ path, patch }) => (
        <Patch text={`--- ${path}\n${patch}`} />
      ))}
      {tool.diffs.length === 0 && <pre>{inputOf(tool) || tool.title}</pre>}
      {tool.output && (
        <pre class="output" tabIndex={0}>
          {plain(tool.output).replace(/^```\w*\n|\n```\s*$/g, "")}
        </pre>
      )}
    </>
  );
  return <Folded kind={`tool tool-${tool.status}`} summary={summary} inside={inside} />;
}

function Plan({ steps }: { steps: Step[] }): VNode {
  const step = ({ content, status }: Step): VNode => {
    const state =
      status === "completed" ? "done" : status === "in_progress" ? "current" : "pending";
    return (
      <li class={state}>
        <span class="step-mark">{state === "done" && <Icon name="check" />}</span>
        <span>
          {content}
          <span class="unseen">, {state}</span>
        </span>
      </li>
    );
  };
  return (
    <div class="plan">
      <p>
        Plan{" "}
        <small>
          {steps.filter(({ status }) => status === "completed").length} of {steps.length}
        </small>
      </p>
      <ol>{steps.map(step)}</ol>
    </div>
  );
}

function Asked({ asked, outcome, chat }: Item & { kind: "approval"; chat: string }): VNode {
  const chosen = asked.options.find(({ id }) => id === outcome?.option);
  const answer = (chosen ? chosen.kind.startsWith("allow") : asked.rule)
    ? "Allowed"
    : chosen?.kind.startsWith("reject")
      ? "Rejected"
      : "Answered";
  const word = outcome
    ? { selected: answer, cancelled: "Cancelled", expired: "Expired" }[outcome.outcome]
    : "Waiting";
  const summary = (
    <>
      <Icon name="shield" />
      <span class="clip">{revealed(asked.title)}</span>
      <small class="tag">{word}</small>
    </>
  );
  const inside = (): VNode => (
    <>
      <Detail chat={chat} asked={asked} />
      {chosen && <p>The answer was “{chosen.name}”.</p>}
    </>
  );
  return <Folded kind={`asked asked-${word.toLowerCase()}`} summary={summary} inside={inside} />;
}

export function ItemView({
  item,
  chat,
  footer,
}: {
  item: Item;
  chat: Chat;
  footer?: string;
}): VNode | null {
  switch (item.kind) {
    case "user":
      return (
        <Bubble
          text={item.text}
          isOwn={item.from !== "agent" && item.from !== "tool"}
          footer={[SENDERS[item.from ?? ""], footer ?? when(item.time)].filter(Boolean).join(" · ")}
        >
          {item.files.map((file) => (
            <Attachment chat={chat} file={file} />
          ))}
        </Bubble>
      );
    case "text":
      return chat.harness === "shell" ? (
        <pre class="printed">{plain(item.text).trimEnd()}</pre>
      ) : (
        <Markdown text={plain(item.text)} sandbox={chat.sandbox} />
      );
    case "thought":
      return (
        <Folded
          kind="thought"
          summary={<span>Thinking</span>}
          inside={() => <Markdown text={item.text} sandbox={chat.sandbox} />}
        />
      );
    case "file":
      return <Attachment chat={chat} file={item.file} />;
    case "tool":
      return <ToolCall tool={item} />;
    case "plan":
      return <Plan steps={item.steps} />;
    case "approval":
      return <Asked {...item} chat={chat.id} />;
    case "note":
      return item.text ? <p class="note">{withOwnLinks(item.text)}</p> : null;
    case "failure":
      return (
        <p class="problem">
          <Icon name="alert" />
          <span>{item.text}</span>
        </p>
      );
  }
}
