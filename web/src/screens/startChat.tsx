// What has to be built before a chat can start, and how far that has got.

import type { VNode } from "preact";
import { UNHURRIED, call, get, request } from "../api/http";
import { lines } from "../api/stream";
import type { Chat, NewCheckout } from "../api/types";
import { apply } from "../state/inbox";
import { redirect } from "../state/route";
import { session } from "../state/session";

export interface Progress {
  what: string;
  fraction: number;
  step: string;
}

export type Show = (progress?: Progress) => void;

/** The server goes on with a build whatever becomes of this, so trying again loses nothing. */
export async function build(what: string, path: string, show: Show): Promise<void> {
  show({ what, fraction: 0, step: "starting" });
  try {
    for await (const text of lines(await request("POST", path, undefined, UNHURRIED))) {
      for (const line of text.map(
        (one) => JSON.parse(one) as Progress & { status: string; message: string },
      )) {
        if (line.status === "done") return;
        if (line.status === "failed") throw new Error(line.message);
        show({ ...line, what });
      }
    }
    throw new Error("the connection was lost; try again");
  } finally {
    show();
  }
}

/** Only the operator can build one. */
export async function ensureTemplate(name: "base" | "desktop", show: Show): Promise<void> {
  const templates = await get<{ templateID: string; aliases: string[] }[]>("/v2/templates");
  if (
    session.value?.operator &&
    !templates.some(({ templateID, aliases }) => [templateID, ...aliases].includes(name))
  ) {
    await build(`Building the ${name} system, once`, `/api/v1/templates/${name}/build`, show);
  }
}

export async function startChat(
  agent: string,
  show: Show,
  where: { sandbox?: string; repository?: NewCheckout } = {},
): Promise<void> {
  await ensureTemplate("base", show);
  const chat = await call<Chat>(
    "POST",
    `/api/v1/agents/${encodeURIComponent(agent)}/chats`,
    where,
    UNHURRIED,
  );
  apply({ whole: false, chats: [chat], deleted: [] });
  redirect(`#/chat/${chat.id}`);
}

export function ProgressBar({ progress }: { progress?: Progress }): VNode | null {
  return progress ? (
    <div class="progress" role="status">
      <strong>{progress.what}</strong>
      <progress value={progress.fraction} aria-label={progress.what} />
      <small>{progress.step}</small>
    </div>
  ) : null;
}
