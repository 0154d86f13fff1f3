// The end of a chat's log, kept current, with earlier parts fetched as the reader goes back.

import { type Signal, signal } from "@preact/signals";
import { chatPath, request } from "../api/http";
import { eventsIn, follow } from "../api/stream";
import type { Chat, ChatEvent } from "../api/types";
import { recall, remember } from "../state/storage";

/** However long a chat is, opening it takes this many events. */
const WINDOW = 100;
const PAGE = 400;
/** Further behind than this, it is quicker to open the chat afresh than to catch up. */
const FAR = 500;
const MAX_KEPT = 3000;

export class Log {
  /** Numbered with no gap, from just after `before`. */
  readonly events: Signal<ChatEvent[]> = signal([]);
  private before: number;

  constructor(private readonly chat: Chat) {
    this.before = Math.max(chat.last_seq - WINDOW, 0);
  }

  get last(): number {
    return this.before + this.events.value.length;
  }

  get hasEarlier(): boolean {
    return (this.events.value[0]?.seq ?? 1) > 1;
  }

  isFarBehind(chat: Chat): boolean {
    return chat.last_seq - this.last > FAR;
  }

  /** For a reader who is at the end, so that a long turn does not slow the page more and more. */
  trim(): void {
    const spare = this.events.value.length - MAX_KEPT / 2;
    if (spare < MAX_KEPT / 2) return;
    this.before += spare;
    this.events.value = this.events.value.slice(spare);
  }

  async follow(stop: AbortSignal): Promise<void> {
    const key = `log/${this.chat.id}`;
    const stored = (await recall<ChatEvent[]>(key)) ?? [];
    if (stored[0] && stored[0].seq + stored.length > this.before) {
      this.before = stored[0].seq - 1;
      this.events.value = stored;
    }
    let saving: ReturnType<typeof setTimeout> | undefined;
    const take = (events: ChatEvent[]): void => {
      if (events.length === 0) return;
      this.events.value = [...this.events.value, ...events];
      if (events.some(({ type }) => type === "forgotten"))
        void this.reload(key).catch(() => remember(key, undefined));
      saving ??= setTimeout(() => {
        saving = undefined;
        void remember(key, this.events.value.slice(-WINDOW));
      }, 300);
    };
    await follow({ url: () => `${chatPath(this.chat.id)}/events?after=${this.last}`, take }, stop);
  }

  /** Replaces the events that are held, here and on the device, since the server has rewritten some. */
  private async reload(key: string): Promise<void> {
    const response = await request(
      "GET",
      `${chatPath(this.chat.id)}/events?after=${this.before}&until=${this.last}`,
    );
    const fresh = new Map(
      eventsIn<ChatEvent>((await response.text()).split("\n")).map((event) => [event.seq, event]),
    );
    this.events.value = this.events.value.map((event) => fresh.get(event.seq) ?? event);
    await remember(key, this.events.value.slice(-WINDOW));
  }

  async loadEarlier(): Promise<void> {
    const [until, after] = [this.before, Math.max(this.before - PAGE, 0)];
    const response = await request(
      "GET",
      `${chatPath(this.chat.id)}/events?after=${after}&until=${until}`,
    );
    const earlier = eventsIn<ChatEvent>((await response.text()).split("\n"));
    if (until !== this.before || earlier.length !== until - after) return;
    this.before = after;
    this.events.value = [...earlier, ...this.events.value];
  }
}
