// What the user's sandboxes take of the host, and the most that they may.

import type { VNode } from "preact";
import { get } from "../api/http";
import { useLoad } from "../ui/hooks";
import { Await } from "../ui/components";

type Amounts = Record<"awake" | "ram_mib" | "disk_mib", number | null>;

function size(mib: number): string {
  return mib < 1024 ? `${mib} MiB` : `${Number((mib / 1024).toFixed(1))} GiB`;
}

const ROWS = [
  ["awake", "Awake sandboxes", String],
  ["ram_mib", "Their RAM", size],
  ["disk_mib", "Disk", size],
] as const;

export function Quota(): VNode {
  return (
    <Await on={useLoad(() => get<{ limit: Amounts; used: Amounts }>("/api/v1/quota"), [])}>
      {({ limit, used }) => (
        <div class="group">
          {ROWS.map(([key, name, show]) => (
            <div class="line">
              <span>{name}</span>
              <small>
                {[used[key], limit[key]]
                  .flatMap((amount) => (amount === null ? [] : show(amount)))
                  .join(" of ")}
              </small>
            </div>
          ))}
        </div>
      )}
    </Await>
  );
}
