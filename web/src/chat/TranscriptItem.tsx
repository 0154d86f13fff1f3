// Renders each kind of item in a transcript.

import type { ComponentChildren, VNode } from "preact";
import { chatPath } from "../api/http";
import type { ApprovalOption, Chat, ChatFile, Sender, ToolDiff } from "../api/types";
import { LineCounts, Patch } from "../ui/Code";
import { Disclosure } from "../ui/Disclosure";
import { escapeInvisible, formatBytes, formatTime, joinDetails, stripAnsi } from "../ui/format";
import { Icon, Spinner } from "../ui/Icon";
import { ApprovalDetail } from "./Approvals";
import { Markdown, withAppLinks } from "./Markdown";
import type { ApprovalItem, Item, MessageItem, PlanStep, ToolItem } from "./transcript";

const TOOL_STATUS_ICONS = {
  running: <Spinner />,
  done: <Icon name="check" />,
  failed: <Icon name="close" />,
  stopped: <Icon name="stop" />,
};

const SENDER_LABELS: Record<Sender, string> = {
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
      <span class="clip">{escapeInvisible(name)}</span>
      <small>{formatBytes(size)}</small>
    </span>
  );
}

function Attachment({ chat, file }: { chat: Chat; file: ChatFile }): VNode {
  const query = new URLSearchParams({ name: file.name });
  const url = `${chatPath(chat.id)}/files/${file.id}?${query.toString()}`;
  return (
    <a class="attachment" href={url} target="_blank">
      {file.image ? (
        <img src={url} alt={file.name} loading="lazy" />
      ) : (
        <FileChip name={file.name} size={file.size ?? 0} />
      )}
    </a>
  );
}

interface BubbleProps {
  text: string;
  footer: ComponentChildren;
  /** Whether the message counts as the user's own. */
  isOwn?: boolean;
  /** The message's attachments. */
  children: ComponentChildren;
}

export function Bubble({ text, footer, isOwn = true, children }: BubbleProps): VNode {
  return (
    <div class={isOwn ? "mine" : "mine theirs"}>
      {isOwn && <span class="unseen">You: </span>}
      {children}
      {text.trim() && <p class="bubble">{text}</p>}
      <small>{footer}</small>
    </div>
  );
}

interface MessageProps {
  message: MessageItem;
  chat: Chat;
  isQueued: boolean;
}

function Message({ message, chat, isQueued }: MessageProps): VNode {
  const isOwn = message.from !== "agent" && message.from !== "tool";
  const sender = message.from && SENDER_LABELS[message.from];
  const status = isQueued ? "Queued" : formatTime(message.time);
  return (
    <Bubble text={message.text} isOwn={isOwn} footer={joinDetails(sender, status)}>
      {message.files.map((file) => (
        <Attachment chat={chat} file={file} />
      ))}
    </Bubble>
  );
}

/** Returns a tool's command if its input has one, and otherwise all of the input. */
function formatToolInput(input: unknown): string {
  const shown = (input as { command?: unknown } | null)?.command ?? input;
  if (shown === null) return "";
  return typeof shown === "string" ? shown : JSON.stringify(shown, null, 2);
}

function stripCodeFence(text: string): string {
  return text.replace(/^```\w*\n|\n```\s*$/g, "");
}

function countLines(diffs: ToolDiff[], prefix: "+" | "-"): number {
  const lines = diffs.flatMap(({ patch }) => patch.split("\n"));
  return lines.filter((line) => line.startsWith(prefix)).length;
}

function ToolUse({ tool }: { tool: ToolItem }): VNode {
  const { title, status, input, output, diffs } = tool;
  const summary = (
    <>
      {TOOL_STATUS_ICONS[status]}
      <span class="clip">{title}</span>
      <span class="unseen">, {status}</span>
      {diffs.length > 0 && (
        <LineCounts added={countLines(diffs, "+")} removed={countLines(diffs, "-")} />
      )}
    </>
  );
  return (
    <Disclosure class={`tool tool-${status}`} summary={summary}>
      {() => (
        <>
          {diffs.map(({ path, patch }) => (
            <Patch text={`--- ${path}\n${patch}`} />
          ))}
          {diffs.length === 0 && <pre>{formatToolInput(input) || title}</pre>}
          {output && (
            <pre class="output" tabIndex={0}>
              {stripCodeFence(stripAnsi(output))}
            </pre>
          )}
        </>
      )}
    </Disclosure>
  );
}

function stepState({ status }: PlanStep): "done" | "current" | "pending" {
  if (status === "completed") return "done";
  return status === "in_progress" ? "current" : "pending";
}

function Step({ step }: { step: PlanStep }): VNode {
  const state = stepState(step);
  return (
    <li class={state}>
      <span class="step-mark">{state === "done" && <Icon name="check" />}</span>
      <span>
        {step.content}
        <span class="unseen">, {state}</span>
      </span>
    </li>
  );
}

function Plan({ steps }: { steps: PlanStep[] }): VNode {
  const doneCount = steps.filter((step) => stepState(step) === "done").length;
  return (
    <div class="plan">
      <p>
        Plan{" "}
        <small>
          {doneCount} of {steps.length}
        </small>
      </p>
      <ol>
        {steps.map((step) => (
          <Step step={step} />
        ))}
      </ol>
    </div>
  );
}

function chosenOption({ approval, outcome }: ApprovalItem): ApprovalOption | undefined {
  if (outcome?.outcome !== "selected") return undefined;
  return approval.options.find(({ id }) => id === outcome.option);
}

function approvalStatus(item: ApprovalItem): string {
  if (!item.outcome) return "Waiting";
  if (item.outcome.outcome === "cancelled") return "Cancelled";
  if (item.outcome.outcome === "expired") return "Expired";

  const chosen = chosenOption(item);
  if (!chosen) return item.approval.rule ? "Allowed" : "Answered";
  if (chosen.kind.startsWith("allow")) return "Allowed";
  if (chosen.kind.startsWith("reject")) return "Rejected";
  return "Answered";
}

function ApprovalRecord({ item, chatId }: { item: ApprovalItem; chatId: string }): VNode {
  const chosen = chosenOption(item);
  const status = approvalStatus(item);
  const summary = (
    <>
      <Icon name="shield" />
      <span class="clip">{escapeInvisible(item.approval.title)}</span>
      <small class="tag">{status}</small>
    </>
  );
  return (
    <Disclosure class={`asked asked-${status.toLowerCase()}`} summary={summary}>
      {() => (
        <>
          <ApprovalDetail chatId={chatId} approval={item.approval} />
          {chosen && <p>The answer was “{chosen.name}”.</p>}
        </>
      )}
    </Disclosure>
  );
}

interface TranscriptItemProps {
  item: Item;
  chat: Chat;
  /** Whether the item is a message that waits for an earlier turn to end. */
  isQueued: boolean;
}

export function TranscriptItem({ item, chat, isQueued }: TranscriptItemProps): VNode | null {
  switch (item.kind) {
    case "user":
      return <Message message={item} chat={chat} isQueued={isQueued} />;
    case "text": {
      const text = stripAnsi(item.text);
      if (chat.harness === "shell") return <pre class="printed">{text.trimEnd()}</pre>;
      return <Markdown text={text} sandbox={chat.sandbox} />;
    }
    case "thought":
      return (
        <Disclosure class="thought" summary={<span>Thinking</span>}>
          {() => <Markdown text={item.text} sandbox={chat.sandbox} />}
        </Disclosure>
      );
    case "file":
      return <Attachment chat={chat} file={item.file} />;
    case "tool":
      return <ToolUse tool={item} />;
    case "plan":
      return <Plan steps={item.steps} />;
    case "approval":
      return <ApprovalRecord item={item} chatId={chat.id} />;
    case "note":
      return item.text ? <p class="note">{withAppLinks(item.text)}</p> : null;
    case "failure":
      return (
        <p class="problem">
          <Icon name="alert" />
          <span>{item.text}</span>
        </p>
      );
  }
}
