// What a sandbox takes of the host, over the last ten minutes that it was awake.

import type { VNode } from "preact";
import { useEffect } from "preact/hooks";
import { getJson, NO_TIMEOUT, request } from "../api/http";
import type { Chat, UsageSample } from "../api/types";
import { visible } from "../state/session";
import { Await, EmptyState, ErrorMessage } from "../ui/components";
import { formatBytes } from "../ui/format";
import { useAction, useLoad } from "../ui/hooks";
import { Spinner } from "../ui/Icon";

const REFRESH_INTERVAL_MS = 5000;

interface GraphProps {
  name: string;
  values: number[];
  /** The top of the scale is at least this, so that small values look small. */
  minScale: number;
  format: (value: number) => string;
}

/** Returns the SVG points of a line that spans a view box of 100 by 41. */
function plotPoints(values: number[], scale: number): string {
  // A single value is drawn as a flat line.
  const plotted = values.length > 1 ? values : [...values, ...values];
  const points = plotted.map((value, index) => {
    const x = (100 * index) / (plotted.length - 1);
    const y = 40 - (36 * value) / scale;
    return `${x},${y}`;
  });
  return points.join(" ");
}

function Graph({ name, values, minScale, format }: GraphProps): VNode {
  const peak = Math.max(...values);
  const points = plotPoints(values, Math.max(peak, minScale));
  return (
    <figure class="graph">
      <figcaption>
        <span>{name}</span>
        <strong>{format(values.at(-1) ?? 0)}</strong>
        <small>peak {format(peak)}</small>
      </figcaption>
      <svg viewBox="0 0 100 41" preserveAspectRatio="none" aria-hidden="true">
        <polygon points={`0,41 ${points} 100,41`} />
        <polyline points={points} />
      </svg>
    </figure>
  );
}

function Graphs({ samples }: { samples: UsageSample[] }): VNode {
  if (samples.length === 0) {
    return (
      <EmptyState icon="chart" title="No usage yet">
        <p>
          It is measured every five seconds while the box is awake. Asleep, it takes no CPU and no
          RAM.
        </p>
      </EmptyState>
    );
  }
  const cpu = samples.map((sample) => sample.cpuUsedPct);
  const ram = samples.map((sample) => sample.memUsed);
  const disk = samples.map((sample) => sample.diskUsed);
  return (
    <>
      <Graph name="CPU" values={cpu} minScale={100} format={(value) => `${value.toFixed(0)}%`} />
      <Graph name="RAM" values={ram} minScale={256e6} format={formatBytes} />
      <Graph name="Disk" values={disk} minScale={100e6} format={formatBytes} />
      <p class="note">Up to the last ten minutes that it was awake</p>
    </>
  );
}

export function Usage({ chat: { sandbox, sandbox_state: state } }: { chat: Chat }): VNode {
  const samples = useLoad(() => getJson<UsageSample[]>(`/sandboxes/${sandbox}/metrics`), [sandbox]);
  const action = useAction();
  const isAwake = state === "awake";

  useEffect(() => {
    const timer = setInterval(() => {
      if (isAwake && visible.value) samples.reload();
    }, REFRESH_INTERVAL_MS);
    return () => clearInterval(timer);
  }, [isAwake]);

  const sleepOrWake = (): void => {
    const verb = isAwake ? "pause" : "connect";
    action.run(() => request("POST", `/sandboxes/${sandbox}/${verb}`, {}, NO_TIMEOUT));
  };

  return (
    <>
      <Await on={samples}>{(loaded) => <Graphs samples={loaded} />}</Await>
      <ErrorMessage error={action.error} />
      <button type="button" class="button" onClick={sleepOrWake}>
        {action.busy && <Spinner />}
        {isAwake ? "Put it to sleep" : "Wake it"}
      </button>
    </>
  );
}
