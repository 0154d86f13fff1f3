// What the user's sandboxes take of the host, and the most that they may.

import type { VNode } from "preact";
import { getJson } from "../api/http";
import type { Allowance } from "../api/types";
import { Await } from "../ui/components";
import { useLoad } from "../ui/hooks";

function formatMib(mib: number): string {
  if (mib < 1024) return `${mib} MiB`;
  const gib = Number((mib / 1024).toFixed(1));
  return `${gib} GiB`;
}

interface QuotaRowProps {
  label: string;
  used?: number | null;
  limit?: number | null;
  format: (amount: number) => string;
}

function QuotaRow({ label, used, limit, format }: QuotaRowProps): VNode {
  const amounts = [used, limit].filter((amount) => typeof amount === "number");
  return (
    <div class="line">
      <span>{label}</span>
      <small>{amounts.map(format).join(" of ")}</small>
    </div>
  );
}

export function Quota(): VNode {
  const allowance = useLoad(() => getJson<Allowance>("/api/v1/quota"), []);
  return (
    <Await on={allowance}>
      {({ used, limit }) => (
        <div class="group">
          <QuotaRow label="Awake sandboxes" used={used.awake} limit={limit.awake} format={String} />
          <QuotaRow
            label="Their RAM"
            used={used.ram_mib}
            limit={limit.ram_mib}
            format={formatMib}
          />
          <QuotaRow label="Disk" used={used.disk_mib} limit={limit.disk_mib} format={formatMib} />
        </div>
      )}
    </Await>
  );
}
