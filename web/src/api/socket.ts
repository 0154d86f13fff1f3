// What the app's WebSockets share: their address, and noticing that one is lost.

import { SILENCE_TIMEOUT_MS } from "./retry";

export function socketUrl(path: string): string {
  return location.origin.replace("http", "ws") + path;
}

/**
 * Passes each message to `onMessage`, and resolves once the socket is closed. It is closed when it
 * falls silent, the app is hidden or shown, `stop` is aborted, or `onMessage` calls `close`.
 */
export async function receiveUntilClosed<Data>(
  socket: WebSocket,
  stop: AbortSignal,
  onMessage: (data: Data, close: () => void) => void,
): Promise<void> {
  const listeners = new AbortController();
  const options = { signal: listeners.signal };
  let watchdog: number | undefined;

  await new Promise<void>((resolve) => {
    const close = (): void => resolve();
    const receive = ({ data }: MessageEvent<Data>): void => {
      clearTimeout(watchdog);
      watchdog = setTimeout(close, SILENCE_TIMEOUT_MS);
      onMessage(data, close);
    };
    stop.addEventListener("abort", close, options);
    document.addEventListener("visibilitychange", close, options);
    socket.addEventListener("close", close, options);
    socket.addEventListener("message", receive, options);
  });

  clearTimeout(watchdog);
  listeners.abort();
  socket.close();
}
