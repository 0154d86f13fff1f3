// The parts of the API that the app uses. docs/openapi.json has them whole.

export interface Session {
  user: string;
  operator: boolean;
  device: string;
  push_key: string;
  harnesses: Harness[];
  certificate_problem?: string | null;
}

export interface Harness {
  name: string;
  installed: boolean;
  secret: string | null;
  host: string | null;
}

export interface Agent {
  name: string;
  harness: string;
  preset?: "assistant";
  model?: string | null;
  instructions?: string | null;
  template?: string | null;
  builtin?: {
    api?: string | null;
    sandbox?: string;
    url?: string | null;
    secret?: string | null;
    context_tokens?: number | null;
  };
  tools?: Record<string, Verdict>;
  approve?: "ask" | "auto";
  ram_mib?: number | null;
  idle_seconds?: number | null;
  allow?: string[];
  deny?: string[];
  secrets?: string[];
  memory?: boolean;
}

export interface Sandbox {
  sandboxID: string;
  dormouse: {
    name: string | null;
    state: string;
    agent: string | null;
    chat: string | null;
    endUser: string | null;
    services: string[];
  };
}

export type Verdict = "allow" | "ask" | "deny";

export interface AgentTool {
  path: string;
  description: string;
  main: Verdict | null;
  task: Verdict | null;
}

export interface Connection {
  name: string;
  kind: "remote" | "local" | "mail";
  target: string;
  tools: number;
  problem: string | null;
  sign_in?: string;
}

export interface Offer {
  name: string;
  title: string;
  needs: "key" | "client" | "mail" | "nothing" | "url";
  hint: string;
  help_url: string | null;
}

export interface ToolCall {
  id: string;
  path: string;
  arguments: unknown;
  status: string;
  error: string | null;
  role: string;
  agent: string | null;
  end_user?: string | null;
  created_at: string;
}

export interface Secret {
  name: string;
  hosts: string[];
  updatedAt: string;
}

export interface Chat {
  id: string;
  agent: string;
  end_user?: string | null;
  harness: string;
  title: string | null;
  latest: {
    kind: "sent" | "finished" | "failed" | "stopped" | "needs_you" | "notified";
    text: string;
  } | null;
  unread: boolean;
  sandbox: string;
  sandbox_state: string | null;
  repository?: Checkout | null;
  /** Of a task agent: the chat that started it. */
  parent?: string;
  last_seq: number;
  waiting: number;
  approvals: Approval[];
  updated_at: string;
}

export interface Forge {
  name: string;
  url: string;
  login: string;
  git_name: string;
  git_email: string;
}

export interface NewCheckout {
  forge: string;
  name: string;
  branch?: string;
}

export interface Checkout {
  forge: string;
  name: string;
  base: string;
  branch: string;
  pull: { number: number; url: string; state: "open" | "closed" | "merged" } | null;
  watch: boolean;
}

export interface Approval {
  approval: string;
  title: string;
  detail?: string | null;
  options: { id: string; name: string; kind: string }[];
  rule?: string | null;
  image?: string;
}

export interface Outcome {
  outcome: "selected" | "cancelled" | "expired";
  option?: string;
}

export interface ChatFile {
  id: string;
  name: string;
  size: number;
  image: boolean;
}

export interface Diff {
  path: string;
  patch: string;
}

export type ChatEvent = { seq: number; time: string } & (
  | { type: "user_message"; text: string; files?: ChatFile[]; key?: string; from?: string }
  | { type: "turn_started"; turn: number }
  | { type: "agent_text" | "agent_thought" | "notice"; text: string }
  | { type: "answer_discarded"; first: number; last: number }
  | { type: "forgotten" }
  | { type: "agent_file"; file: ChatFile }
  | { type: "tool_call" | "tool_update"; id: string; title: string | null; input: unknown }
  | { type: "tool_output"; id: string; text: string }
  | { type: "tool_diff"; id: string; diffs: Diff[] }
  | { type: "tool_result"; id: string; failed: boolean; output: string }
  | { type: "plan"; entries: unknown }
  | ({ type: "approval_requested" } & Approval)
  | ({ type: "approval_resolved"; approval: string } & Outcome)
  | { type: "sandbox_state"; state: string; boot_ms?: number; restored?: boolean; failure?: string }
  | {
      type: "turn_ended";
      reason: string;
      message?: string;
      exit_code?: number;
      usage?: Record<string, number>;
    }
);
