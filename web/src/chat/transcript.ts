// Turns a run of events, which may start in the middle of a turn, into the items of a transcript.

import type {
  Approval,
  ChatEvent,
  ChatFile,
  EventOf,
  Outcome,
  Sender,
  ToolDiff,
} from "../api/types";

export interface MessageItem {
  kind: "user";
  seq: number;
  text: string;
  files: ChatFile[];
  time: string;
  /** What sent the message, if no person did. */
  from?: Sender | null;
}

interface TextItem {
  kind: "text" | "thought" | "note" | "failure";
  seq: number;
  text: string;
}

interface FileItem {
  kind: "file";
  seq: number;
  file: ChatFile;
}

export interface ToolItem {
  kind: "tool";
  seq: number;
  title: string;
  input: unknown;
  output: string;
  diffs: ToolDiff[];
  status: "running" | "done" | "failed" | "stopped";
}

export interface PlanStep {
  content: string;
  status: string;
}

interface PlanItem {
  kind: "plan";
  seq: number;
  steps: PlanStep[];
}

export interface ApprovalItem {
  kind: "approval";
  seq: number;
  approval: Approval;
  outcome?: Outcome;
}

/** One row of a transcript. Its `seq` is the number of the event that began it. */
export type Item = MessageItem | TextItem | FileItem | ToolItem | PlanItem | ApprovalItem;

export interface Transcript {
  items: Item[];
  /** Messages whose turn has not started. They are shown last, so that they split no answer. */
  queued: MessageItem[];
  /** The idempotency keys of the messages among the events. */
  messageKeys: Set<string>;
  /** The ids of the approvals that have an outcome. */
  resolvedApprovals: Set<string>;
}

/** Picks out the well-formed steps, since a harness may put anything in a plan. */
function parsePlan(entries: unknown): PlanStep[] {
  if (!Array.isArray(entries)) return [];
  const steps: PlanStep[] = [];
  for (const entry of entries as (Record<string, unknown> | null)[]) {
    if (typeof entry?.content === "string") {
      steps.push({ content: entry.content, status: String(entry.status) });
    }
  }
  return steps;
}

/** Drops the pieces of answers that broke off and were given again. */
function withoutDiscarded(events: ChatEvent[]): ChatEvent[] {
  const discards = events.filter((event) => event.type === "answer_discarded");
  return events.filter(
    ({ seq }) => !discards.some(({ first, last }) => first <= seq && seq <= last),
  );
}

class TranscriptBuilder {
  private readonly items: Item[] = [];
  private readonly messageKeys = new Set<string>();
  private readonly resolvedApprovals = new Set<string>();
  /** Messages by their number, which also names the turn that will answer them. */
  private readonly queued = new Map<number, MessageItem>();
  private readonly approvals = new Map<string, ApprovalItem>();
  /** The current turn's tool calls, by id. */
  private readonly tools = new Map<string, ToolItem>();
  /** The current turn's plan. */
  private plan?: PlanItem;

  add(event: ChatEvent): void {
    const { seq } = event;
    switch (event.type) {
      case "user_message":
        this.queueMessage(event);
        break;
      case "turn_started":
        this.startTurn(event);
        break;
      case "agent_text":
        this.appendText("text", seq, event.text);
        break;
      case "agent_thought":
        this.appendText("thought", seq, event.text);
        break;
      case "agent_file":
        this.items.push({ kind: "file", seq, file: event.file });
        break;
      case "tool_call":
      case "tool_update": {
        const tool = this.toolFor(event);
        if (event.title) tool.title = event.title;
        tool.input = event.input ?? tool.input;
        break;
      }
      case "tool_output":
        this.toolFor(event).output += event.text;
        break;
      case "tool_diff":
        this.toolFor(event).diffs = event.diffs;
        break;
      case "tool_result": {
        const tool = this.toolFor(event);
        tool.status = event.failed ? "failed" : "done";
        if (event.output) tool.output = event.output;
        break;
      }
      case "plan":
        this.updatePlan(event);
        break;
      case "approval_requested": {
        const item: ApprovalItem = { kind: "approval", seq, approval: event };
        this.items.push(item);
        this.approvals.set(event.approval, item);
        break;
      }
      case "approval_resolved": {
        const item = this.approvals.get(event.approval);
        if (item) item.outcome = event;
        this.resolvedApprovals.add(event.approval);
        break;
      }
      case "sandbox_state":
        this.addSandboxState(event);
        break;
      case "forgotten":
        this.addNote(seq, "Something has been forgotten in this chat.");
        break;
      case "notice":
        this.addNote(seq, event.text);
        break;
      case "turn_ended":
        this.endTurn(event);
        break;
    }
  }

  finish(): Transcript {
    const { items, messageKeys, resolvedApprovals } = this;
    return { items, queued: [...this.queued.values()], messageKeys, resolvedApprovals };
  }

  private addNote(seq: number, text: string): void {
    this.items.push({ kind: "note", seq, text });
  }

  private addFailure(seq: number, text: string): void {
    if (text) this.items.push({ kind: "failure", seq, text });
  }

  private queueMessage({ seq, text, files, time, from, key }: EventOf<"user_message">): void {
    this.queued.set(seq, { kind: "user", seq, text, files: files ?? [], time, from });
    if (key) this.messageKeys.add(key);
  }

  private startTurn({ seq, turn }: EventOf<"turn_started">): void {
    const message = this.queued.get(turn);
    if (message) {
      this.items.push(message);
      this.queued.delete(turn);
    } else {
      // The message is before the loaded events. An empty note still keeps two answers apart.
      this.addNote(seq, "");
    }
  }

  private appendText(kind: "text" | "thought", seq: number, text: string): void {
    const last = this.items.at(-1);
    if (last?.kind === kind) last.text += text;
    else this.items.push({ kind, seq, text });
  }

  /** Returns a tool call's item. Any event may add it, since the call's start may not be loaded. */
  private toolFor({ id, seq }: { id: string; seq: number }): ToolItem {
    const known = this.tools.get(id);
    if (known) return known;

    const tool: ToolItem = {
      kind: "tool",
      seq,
      title: "A tool",
      input: null,
      output: "",
      diffs: [],
      status: "running",
    };
    this.items.push(tool);
    this.tools.set(id, tool);
    return tool;
  }

  private updatePlan({ seq, entries }: EventOf<"plan">): void {
    if (!this.plan) {
      this.plan = { kind: "plan", seq, steps: [] };
      this.items.push(this.plan);
    }
    this.plan.steps = parsePlan(entries);
  }

  private addSandboxState({ seq, failure, boot_ms, restored }: EventOf<"sandbox_state">): void {
    if (failure) this.addFailure(seq, `The sandbox failed: ${failure}`);
    if (typeof boot_ms === "number") {
      const verb = restored ? "Woke" : "Booted";
      this.addNote(seq, `${verb} in ${(boot_ms / 1000).toFixed(2)} s`);
    }
  }

  private endTurn({ seq, reason, message, exit_code, usage }: EventOf<"turn_ended">): void {
    if (reason === "cancelled") {
      this.addNote(seq, "Stopped");
    } else if (reason !== "end_turn") {
      this.addFailure(seq, message ?? `The turn ended early: ${reason.replaceAll("_", " ")}`);
    } else if (exit_code) {
      this.addFailure(seq, `Exit status ${exit_code}`);
    }

    const tokens = Object.values(usage ?? {}).reduce((sum, count) => sum + count, 0);
    if (tokens > 0) this.addNote(seq, `${tokens.toLocaleString()} tokens`);

    for (const tool of this.tools.values()) {
      if (tool.status === "running") tool.status = "stopped";
    }
    this.tools.clear();
    this.plan = undefined;
  }
}

export function buildTranscript(events: ChatEvent[]): Transcript {
  const builder = new TranscriptBuilder();
  for (const event of withoutDiscarded(events)) builder.add(event);
  return builder.finish();
}
