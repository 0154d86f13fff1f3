// Reads streamed responses, and follows server-sent events across any loss of the network.

import { isPermanent, request } from "./http";
import { backOff, onResume, SILENCE_TIMEOUT_MS } from "./retry";

const DATA_PREFIX = "data: ";

/** Yields the complete lines of each read. A line that is cut short is never yielded. */
export async function* readLines(response: Response): AsyncGenerator<string[]> {
  if (!response.body) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop() ?? "";
    yield lines;
  }
}

/** Returns the JSON payloads among the lines of a stream of server-sent events. */
export function parseEvents<T>(lines: string[]): T[] {
  return lines
    .filter((line) => line.startsWith(DATA_PREFIX))
    .map((line) => JSON.parse(line.slice(DATA_PREFIX.length)) as T);
}

interface Subscriber<T> {
  /** Called before each connection, so that the URL can say where to resume. */
  url: () => string;
  onEvents: (events: T[]) => void;
  onConnectionChange?: (isConnected: boolean) => void;
}

/** Follows server-sent events until `stop` is aborted or the server refuses permanently. */
export async function followEvents<T>(
  { url, onEvents, onConnectionChange }: Subscriber<T>,
  stop: AbortSignal,
): Promise<void> {
  let connection = new AbortController();
  const disconnect = (): void => connection.abort();
  stop.addEventListener("abort", disconnect);
  addEventListener("offline", disconnect, { signal: stop });
  onResume(disconnect, stop);

  for (let failures = 0; !stop.aborted; failures++) {
    connection = new AbortController();
    let watchdog = setTimeout(disconnect, SILENCE_TIMEOUT_MS);
    try {
      const response = await request("GET", url(), undefined, { signal: connection.signal });
      onConnectionChange?.(true);
      for await (const lines of readLines(response)) {
        clearTimeout(watchdog);
        watchdog = setTimeout(disconnect, SILENCE_TIMEOUT_MS);
        failures = 0;
        onEvents(parseEvents<T>(lines));
      }
    } catch (error) {
      if (isPermanent(error)) {
        onConnectionChange?.(false);
        return;
      }
    } finally {
      clearTimeout(watchdog);
    }

    // The first reconnection usually works at once, so the user is not told of it.
    if (failures > 0 || !navigator.onLine) onConnectionChange?.(false);
    await backOff(failures);
  }
}
