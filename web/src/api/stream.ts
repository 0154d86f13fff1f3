// Streams that go on through any cut of the network.

import { isFinal, request } from "./http";

/** The server sends something every 15 s, so a connection that is silent for longer has died unnoticed. */
const SILENCE_MS = 40_000;
const LONGEST_WAIT_MS = 5000;

/** Calls back when the network or the app comes back, which is when old connections are likely dead. */
export function onReturn(callback: () => void, signal?: AbortSignal): void {
  addEventListener("online", callback, { signal });
  document.addEventListener("visibilitychange", () => document.hidden || callback(), { signal });
}

/** Waits longer after each failure, but not once there is reason to hope. */
export function backOff(failures: number): Promise<void> {
  const done = new AbortController();
  return new Promise<void>((resolve) => {
    setTimeout(resolve, Math.min(250 * 2 ** failures, LONGEST_WAIT_MS));
    onReturn(resolve, done.signal);
  }).then(() => done.abort());
}

/** The whole lines of each read. One that a cut leaves unfinished is never given. */
export async function* lines(response: Response): AsyncGenerator<string[]> {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader?.read(); read && !read.done; read = await reader?.read()) {
    const whole = (rest + read.value).split("\n");
    rest = whole.pop() ?? "";
    yield whole;
  }
}

export function eventsIn<T>(text: string[]): T[] {
  return text
    .filter((line) => line.startsWith("data: "))
    .map((line) => JSON.parse(line.slice(6)) as T);
}

interface Follower<T> {
  /** Asked for at each connection, so that it can say where to go on from. */
  url: () => string;
  take: (events: T[]) => void;
  connected?: (is: boolean) => void;
}

/** Follows server-sent events until `stop`, or a refusal that is final. */
export async function follow<T>(
  { url, take, connected }: Follower<T>,
  stop: AbortSignal,
): Promise<void> {
  let connection = new AbortController();
  const drop = (): void => connection.abort();
  stop.addEventListener("abort", drop);
  addEventListener("offline", drop, { signal: stop });
  onReturn(drop, stop);
  for (let failures = 0; !stop.aborted; failures++) {
    connection = new AbortController();
    let watchdog = setTimeout(drop, SILENCE_MS);
    try {
      const response = await request("GET", url(), undefined, { signal: connection.signal });
      connected?.(true);
      for await (const text of lines(response)) {
        clearTimeout(watchdog);
        [watchdog, failures] = [setTimeout(drop, SILENCE_MS), 0];
        take(eventsIn<T>(text));
      }
    } catch (error) {
      if (isFinal(error)) return connected?.(false);
    } finally {
      clearTimeout(watchdog);
    }
    // One reconnection that works at once is not worth a word.
    if (failures > 0 || !navigator.onLine) connected?.(false);
    await backOff(failures);
  }
}
