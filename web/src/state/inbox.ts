// The list of chats, kept current by the server.

import { signal } from "@preact/signals";
import { follow } from "../api/stream";
import type { Chat } from "../api/types";
import { recall, remember } from "./storage";

interface Changes {
  whole: boolean;
  chats: Chat[];
  deleted: string[];
}

/** The latest first. It is from the device's own copy until `fresh`. */
export const chats = signal<Chat[] | undefined>(undefined);
export const fresh = signal(false);
export const online = signal(true);

let saving: ReturnType<typeof setTimeout> | undefined;

export function apply({ whole, chats: changed, deleted }: Changes): void {
  const [before, ids] = [chats.value ?? [], new Set(changed.map(({ id }) => id))];
  const gone = before.filter(({ id }) => deleted.includes(id) || (whole && !ids.has(id)));
  const kept = before.filter((chat) => !ids.has(chat.id) && !gone.includes(chat));
  chats.value = [...kept, ...changed].sort((a, b) => b.updated_at.localeCompare(a.updated_at));
  gone.forEach(({ id }) => void remember(`log/${id}`, undefined));
  saving ??= setTimeout(() => {
    saving = undefined;
    void remember("chats", chats.value);
  }, 300);
}

export async function followChats(stop: AbortSignal): Promise<void> {
  chats.value ??= await recall<Chat[]>("chats");
  const take = (all: Changes[]): void => {
    all
      .filter((changes) => changes.whole || changes.chats.length + changes.deleted.length > 0)
      .forEach(apply);
    fresh.value ||= all.length > 0;
  };
  await follow({ url: () => "/api/v1/inbox", take, connected: (is) => (online.value = is) }, stop);
}

export function titleOf(chat: Chat): string {
  return chat.title ?? "New chat";
}

/** Its task agents and theirs, each after the one that started it and with its depth. */
export function below(chat: Chat, depth = 1): [Chat, number][] {
  const own = (chats.value ?? []).filter(({ parent }) => parent === chat.id);
  own.sort((a, b) => titleOf(a).localeCompare(titleOf(b)));
  return own.flatMap((task): [Chat, number][] => [[task, depth], ...below(task, depth + 1)]);
}
