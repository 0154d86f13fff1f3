// What a sandbox takes of the host, over the last ten minutes that it was awake.

import type { VNode } from "preact";
import { useEffect } from "preact/hooks";
import { UNHURRIED, get, request } from "../api/http";
import type { Chat } from "../api/types";
import { visible } from "../state/session";
import { bytes } from "../ui/format";
import { useAction, useLoad } from "../ui/hooks";
import { Spinner } from "../ui/Icon";
import { Await, Empty, Problem } from "../ui/components";

interface Sample {
  cpuUsedPct: number;
  memUsed: number;
  diskUsed: number;
}

const EVERY_MS = 5000;

function Graph({
  name,
  values,
  least,
  show,
}: {
  name: string;
  values: number[];
  least: number;
  show: (value: number) => string;
}): VNode {
  const [peak, all] = [Math.max(...values), values.length > 1 ? values : [...values, ...values]];
  const line = all
    .map(
      (value, index) =>
        `${(100 * index) / (all.length - 1)},${40 - (36 * value) / Math.max(peak, least)}`,
    )
    .join(" ");
  return (
    <figure class="graph">
      <figcaption>
        <span>{name}</span>
        <strong>{show(values.at(-1) ?? 0)}</strong>
        <small>peak {show(peak)}</small>
      </figcaption>
      <svg viewBox="0 0 100 41" preserveAspectRatio="none" aria-hidden="true">
        <polygon points={`0,41 ${line} 100,41`} />
        <polyline points={line} />
      </svg>
    </figure>
  );
}

export function Usage({ chat: { sandbox, sandbox_state: state } }: { chat: Chat }): VNode {
  const [samples, action, isAwake] = [
    useLoad(() => get<Sample[]>(`/sandboxes/${sandbox}/metrics`), [sandbox]),
    useAction(),
    state === "awake",
  ];
  useEffect(() => {
    const timer = setInterval(() => isAwake && visible.value && samples.reload(), EVERY_MS);
    return () => clearInterval(timer);
  }, [isAwake]);
  const toggle = (): void =>
    action.run(() =>
      request("POST", `/sandboxes/${sandbox}/${isAwake ? "pause" : "connect"}`, {}, UNHURRIED),
    );
  return (
    <>
      <Await on={samples}>
        {(all) =>
          all.length === 0 ? (
            <Empty icon="chart" title="No usage yet">
              <p>
                It is measured every five seconds while the box is awake. Asleep, it takes no CPU
                and no RAM.
              </p>
            </Empty>
          ) : (
            <>
              <Graph
                name="CPU"
                values={all.map((one) => one.cpuUsedPct)}
                least={100}
                show={(value) => `${value.toFixed(0)}%`}
              />
              <Graph name="RAM" values={all.map((one) => one.memUsed)} least={256e6} show={bytes} />
              <Graph
                name="Disk"
                values={all.map((one) => one.diskUsed)}
                least={100e6}
                show={bytes}
              />
              <p class="note">Up to the last ten minutes that it was awake</p>
            </>
          )
        }
      </Await>
      <Problem error={action.error} />
      <button type="button" class="button" onClick={toggle}>
        {action.busy && <Spinner />}
        {isAwake ? "Put it to sleep" : "Wake it"}
      </button>
    </>
  );
}
