// The end of a chat's log, kept current. Earlier events are fetched as the reader scrolls back.

import { signal, type Signal } from "@preact/signals";
import { chatPath, request } from "../api/http";
import { followEvents, parseEvents } from "../api/stream";
import type { Chat, ChatEvent } from "../api/types";
import { deleteCache, eventLogKey, readCache, writeCache } from "../state/storage";

/** However long a chat is, opening it loads this many events. As many are cached on the device. */
const INITIAL_EVENTS = 100;
const PAGE_SIZE = 400;
/** Further behind than this, it is quicker to open the chat afresh than to catch up. */
const MAX_EVENTS_BEHIND = 500;
const MAX_EVENTS_HELD = 3000;
const EVENTS_AFTER_TRIM = MAX_EVENTS_HELD / 2;
const SAVE_DELAY_MS = 300;

export class EventLog {
  /** The events that are loaded. Their numbers run from `offset + 1`, with no gaps. */
  readonly events: Signal<ChatEvent[]> = signal([]);
  /** How many of the chat's events come before `events`. */
  private offset: number;
  private readonly eventsPath: string;
  private readonly cacheKey: string;
  private saveTimer?: number;

  constructor(chat: Chat) {
    this.offset = Math.max(chat.last_seq - INITIAL_EVENTS, 0);
    this.eventsPath = `${chatPath(chat.id)}/events`;
    this.cacheKey = eventLogKey(chat.id);
  }

  get lastSeq(): number {
    return this.offset + this.events.value.length;
  }

  get hasEarlier(): boolean {
    const [first] = this.events.value;
    return first !== undefined && first.seq > 1;
  }

  isFarBehind(chat: Chat): boolean {
    return chat.last_seq - this.lastSeq > MAX_EVENTS_BEHIND;
  }

  /** Drops the oldest events if there are many, so that a long turn does not slow the page. */
  trim(): void {
    const held = this.events.value.length;
    if (held < MAX_EVENTS_HELD) return;
    const dropped = held - EVENTS_AFTER_TRIM;
    this.offset += dropped;
    this.events.value = this.events.value.slice(dropped);
  }

  /** Shows the cached events, then follows new ones until `stop` is aborted. */
  async follow(stop: AbortSignal): Promise<void> {
    await this.loadCached();
    const url = (): string => `${this.eventsPath}?after=${this.lastSeq}`;
    await followEvents<ChatEvent>({ url, onEvents: (events) => this.append(events) }, stop);
  }

  async loadEarlier(): Promise<void> {
    const until = this.offset;
    const after = Math.max(until - PAGE_SIZE, 0);
    const earlier = await this.fetchRange(after, until);

    // Either a trim in the meantime or a short answer would leave a gap.
    if (until !== this.offset || earlier.length !== until - after) return;
    this.offset = after;
    this.events.value = [...earlier, ...this.events.value];
  }

  private async loadCached(): Promise<void> {
    const cached = (await readCache<ChatEvent[]>(this.cacheKey)) ?? [];
    const [first] = cached;
    if (!first) return;

    const isRecent = first.seq + cached.length > this.offset;
    if (!isRecent) return;
    this.offset = first.seq - 1;
    this.events.value = cached;
  }

  private append(events: ChatEvent[]): void {
    if (events.length === 0) return;
    this.events.value = [...this.events.value, ...events];

    if (events.some(({ type }) => type === "forgotten")) {
      void this.refetch().catch(() => deleteCache(this.cacheKey));
    }
    this.saveTimer ??= setTimeout(() => {
      this.saveTimer = undefined;
      void this.save();
    }, SAVE_DELAY_MS);
  }

  private save(): Promise<void> {
    return writeCache(this.cacheKey, this.events.value.slice(-INITIAL_EVENTS));
  }

  /** Replaces the loaded and the cached events, after the server has rewritten some. */
  private async refetch(): Promise<void> {
    const fetched = await this.fetchRange(this.offset, this.lastSeq);
    const bySeq = new Map(fetched.map((event) => [event.seq, event]));
    this.events.value = this.events.value.map((event) => bySeq.get(event.seq) ?? event);
    await this.save();
  }

  private async fetchRange(after: number, until: number): Promise<ChatEvent[]> {
    const response = await request("GET", `${this.eventsPath}?after=${after}&until=${until}`);
    const text = await response.text();
    return parseEvents<ChatEvent>(text.split("\n"));
  }
}
