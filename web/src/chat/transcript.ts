// Turns a run of events, which may start in the middle of a turn, into the things that a reader sees.

import type { Approval, ChatEvent, ChatFile, Diff, Outcome } from "../api/types";

export interface Said {
  text: string;
  files: ChatFile[];
  time: string;
  /** What sent it, if no person did. */
  from?: string;
}

export interface Tool {
  title: string;
  input: unknown;
  output: string;
  diffs: Diff[];
  status: "running" | "done" | "failed" | "stopped";
}

export interface Step {
  content: string;
  status: string;
}

export type Item = { seq: number } & (
  | ({ kind: "user" } & Said)
  | { kind: "text" | "thought" | "note" | "failure"; text: string }
  | { kind: "file"; file: ChatFile }
  | ({ kind: "tool" } & Tool)
  | { kind: "plan"; steps: Step[] }
  | { kind: "approval"; asked: Approval; outcome?: Outcome }
);

type Of<Kind> = Item & { kind: Kind };

export interface Folded {
  items: Item[];
  /** Messages whose turn has not started. They are shown last, so that they split no answer. */
  queued: Of<"user">[];
  /** The keys of messages, and the ids of approvals that have an outcome. */
  settled: Set<string>;
}

/** A harness may put anything in a plan. */
function steps(entries: unknown): Step[] {
  const all = Array.isArray(entries) ? (entries as (Record<string, unknown> | null)[]) : [];
  return all.flatMap((entry) =>
    typeof entry?.content === "string"
      ? [{ content: entry.content, status: String(entry.status) }]
      : [],
  );
}

function ending({
  reason,
  message,
  exit_code: code,
}: ChatEvent & { type: "turn_ended" }): ["note" | "failure", string] | undefined {
  if (reason === "cancelled") return ["note", "Stopped"];
  if (reason !== "end_turn")
    return ["failure", message ?? `The turn ended early: ${reason.replaceAll("_", " ")}`];
  return code ? ["failure", `Exit status ${code}`] : undefined;
}

/** Drops the pieces of answers that broke off and were given again. */
function withoutDiscarded(events: ChatEvent[]): ChatEvent[] {
  const discards = events.filter((event) => event.type === "answer_discarded");
  return events.filter(
    ({ seq }) => !discards.some(({ first, last }) => first <= seq && seq <= last),
  );
}

export function fold(events: ChatEvent[]): Folded {
  const [items, settled]: [Item[], Set<string>] = [[], new Set()];
  const [queued, tools, approvals] = [
    new Map<number, Of<"user">>(),
    new Map<string, Of<"tool">>(),
    new Map<string, Of<"approval">>(),
  ];
  let plan: Of<"plan"> | undefined;
  const add = <T extends Item>(item: T): T => (items.push(item), item);
  const tool = ({ id, seq }: { id: string; seq: number }): Of<"tool"> => {
    const found =
      tools.get(id) ??
      add<Of<"tool">>({
        seq,
        kind: "tool",
        title: "A tool",
        input: null,
        output: "",
        diffs: [],
        status: "running",
      });
    tools.set(id, found);
    return found;
  };

  for (const event of withoutDiscarded(events)) {
    const { seq } = event;
    switch (event.type) {
      case "user_message":
        queued.set(seq, {
          seq,
          kind: "user",
          text: event.text,
          files: event.files ?? [],
          time: event.time,
          from: event.from,
        });
        settled.add(event.key ?? "");
        break;
      case "turn_started":
        // With its message out of sight, an empty note still keeps two answers apart.
        add(queued.get(event.turn) ?? { seq, kind: "note", text: "" });
        queued.delete(event.turn);
        break;
      case "agent_text":
      case "agent_thought": {
        const [kind, last] = [
          event.type === "agent_text" ? "text" : "thought",
          items.at(-1),
        ] as const;
        if (last?.kind === kind) last.text += event.text;
        else add({ seq, kind, text: event.text });
        break;
      }
      case "agent_file":
        add({ seq, kind: "file", file: event.file });
        break;
      case "tool_call":
      case "tool_update":
        Object.assign(
          tool(event),
          event.title && { title: event.title },
          event.input != null && { input: event.input },
        );
        break;
      case "tool_output":
        tool(event).output += event.text;
        break;
      case "tool_diff":
        tool(event).diffs = event.diffs;
        break;
      case "tool_result":
        Object.assign(
          tool(event),
          { status: event.failed ? "failed" : "done" },
          event.output && { output: event.output },
        );
        break;
      case "plan":
        plan = Object.assign(plan ?? add<Of<"plan">>({ seq, kind: "plan", steps: [] }), {
          steps: steps(event.entries),
        });
        break;
      case "approval_requested":
        approvals.set(event.approval, add({ seq, kind: "approval", asked: event }));
        break;
      case "approval_resolved":
        Object.assign(approvals.get(event.approval) ?? {}, { outcome: event });
        settled.add(event.approval);
        break;
      case "sandbox_state":
        if (event.failure)
          add({ seq, kind: "failure", text: `The sandbox failed: ${event.failure}` });
        if (event.boot_ms !== undefined) {
          add({
            seq,
            kind: "note",
            text: `${event.restored ? "Woke" : "Booted"} in ${(event.boot_ms / 1000).toFixed(2)} s`,
          });
        }
        break;
      case "forgotten":
        add({ seq, kind: "note", text: "Something has been forgotten in this chat." });
        break;
      case "notice":
        add({ seq, kind: "note", text: event.text });
        break;
      case "turn_ended": {
        const [kind, text] = ending(event) ?? [];
        if (kind && text) add({ seq, kind, text });
        const tokens = Object.values(event.usage ?? {}).reduce((sum, count) => sum + count, 0);
        if (tokens > 0) add({ seq, kind: "note", text: `${tokens.toLocaleString()} tokens` });
        tools.forEach(
          (call) => (call.status = call.status === "running" ? "stopped" : call.status),
        );
        tools.clear();
        plan = undefined;
      }
    }
  }
  return { items, queued: [...queued.values()], settled };
}
