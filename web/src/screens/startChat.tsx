// Starts a chat, after building whatever it needs, and shows how far a build has got.

import type { VNode } from "preact";
import { AGENTS_PATH, getJson, NO_TIMEOUT, request, requestJson } from "../api/http";
import { readLines } from "../api/stream";
import type { BuildProgress, Chat, NewChatRequest, Template } from "../api/types";
import { applyInboxChanges } from "../state/inbox";
import { redirect } from "../state/route";
import { session } from "../state/session";

export interface Progress {
  title: string;
  fraction: number;
  step: string;
}

/** Called as a build advances, and with `undefined` when it is over. */
export type OnProgress = (progress: Progress | undefined) => void;

/** Runs a build to its end. The server goes on if the connection is lost, so a retry is cheap. */
export async function runBuild(title: string, path: string, onProgress: OnProgress): Promise<void> {
  onProgress({ title, fraction: 0, step: "starting" });
  try {
    const response = await request("POST", path, undefined, NO_TIMEOUT);
    for await (const lines of readLines(response)) {
      for (const line of lines) {
        const report = JSON.parse(line) as BuildProgress;
        if (report.status === "done") return;
        if (report.status === "failed") throw new Error(report.message);
        onProgress({ title, fraction: report.fraction, step: report.step });
      }
    }
    throw new Error("the connection was lost; try again");
  } finally {
    onProgress(undefined);
  }
}

/** Builds a template if it is missing and the user is the operator, who alone can build it. */
export async function ensureTemplate(
  name: "base" | "desktop",
  onProgress: OnProgress,
): Promise<void> {
  const templates = await getJson<Template[]>("/v2/templates");
  const exists = templates.some(
    ({ templateID, aliases }) => templateID === name || aliases?.includes(name),
  );
  if (exists || !session.value?.operator) return;
  await runBuild(
    `Building the ${name} system, once`,
    `/api/v1/templates/${name}/build`,
    onProgress,
  );
}

/** Creates a chat with an agent, and opens it. */
export async function startChat(
  agent: string,
  onProgress: OnProgress,
  options: NewChatRequest = {},
): Promise<void> {
  await ensureTemplate("base", onProgress);
  const path = `${AGENTS_PATH}/${encodeURIComponent(agent)}/chats`;
  const chat = await requestJson<Chat>("POST", path, options, NO_TIMEOUT);
  applyInboxChanges({ whole: false, chats: [chat], deleted: [] });
  redirect(`#/chat/${chat.id}`);
}

export function ProgressBar({ progress }: { progress?: Progress }): VNode | null {
  if (!progress) return null;
  return (
    <div class="progress" role="status">
      <strong>{progress.title}</strong>
      <progress value={progress.fraction} aria-label={progress.title} />
      <small>{progress.step}</small>
    </div>
  );
}
