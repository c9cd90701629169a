"""Measures the packs, as root on a throwaway machine that has the packages in its folder. It prints one JSON object."""

import json
import os
import random
import statistics
import subprocess
import time
import urllib.request
from pathlib import Path

IDLE_SECONDS = 120
KILLS = 21
PERIOD_SECONDS = 1

# The packs for any host, with the settings that they need there and for the fleet. The rest are their defaults.
FOR_ANY_HOST = [
    ("unit", "-s unit=api.service", ""),
    ("disk", "-s logs=/srv/logs", ""),
    ("memory", "-s unit=hog.service -s process=hog", "-s keeper=one"),
    ("leak", "-s unit=leaky.service -s process=leaky", "-s mebibytes=50 -s keeper=one"),
    ("certificate", "-s unit=tls.service -s renewal=renew.service", "-s server_name=shop.example"),
    ("clock", "", ""),
    ("job", "-s unit=backup.service -s folder=/srv/backups", "-s file=done"),
]

MONIT = f"""
set daemon {PERIOD_SECONDS}
check process nginx with pidfile /run/nginx.pid
    start program = "/usr/bin/systemctl start nginx"
    stop program = "/usr/bin/systemctl stop nginx"
    if failed port 80 protocol http then restart
"""


def run(script: str) -> str:
    return subprocess.run(["bash", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout


def cpu_seconds(pid: int) -> float:
    """What a process has used, with the commands that it has run."""
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(") ")[-1].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def idle() -> float:
    """The percentage of a core that the daemon takes with the packs for any host."""
    for pack, of_host, of_fleet in FOR_ANY_HOST:
        run(f"wvm pack allow {pack} {of_host} && wvm pack add {pack} --on one --dir fleet {of_fleet}")
    run("wvm apply fleet")
    time.sleep(10)
    pid = int(run("systemctl show --property MainPID --value wvm"))
    before = cpu_seconds(pid)
    time.sleep(IDLE_SECONDS)
    return round(100 * (cpu_seconds(pid) - before) / IDLE_SECONDS, 2)


def answers() -> bool:
    try:
        urllib.request.urlopen("http://127.0.0.1", timeout=1).close()
    except OSError:
        return False
    return True


def outages() -> dict[str, int]:
    """From killing nginx until it answers again. The kills are spread evenly over the watcher's period."""
    phases = [PERIOD_SECONDS * number / KILLS for number in range(KILLS)]
    random.Random(1).shuffle(phases)
    times = []
    for phase in phases:
        time.sleep(2 * PERIOD_SECONDS + phase)
        run("systemctl reset-failed nginx && systemctl kill --signal KILL nginx")
        start = time.monotonic()
        while answers():
            pass
        while not answers():
            if time.monotonic() - start > 60:
                raise TimeoutError("nginx has not come back")
            time.sleep(0.005)
        times.append(1000 * (time.monotonic() - start))
    return {"p50_ms": round(statistics.median(times)), "max_ms": round(max(times))}


def main() -> None:
    run("""
        dpkg -i wvm_*.deb
        dpkg -x monit*.deb monit
        dpkg -x chrony*.deb chrony && cp chrony/usr/bin/chronyc /usr/bin && cp chrony/usr/sbin/chronyd /usr/sbin
        bash /srv/packs.sh prepare
        systemctl stop meminfo && umount /proc/meminfo
        sudo -u wvm wvm init --config /etc/wvm/wvm.toml --state-dir /var/lib/wvm --home /var/lib/wvm/sam --name one
        systemctl start wvm""")
    os.environ["WVM_HOME"] = "/var/lib/wvm/sam"
    idle_cpu = idle()
    run(f"""
        wvm pack allow nginx
        wvm pack add nginx --on one --dir fleet -s every={PERIOD_SECONDS}s -s for=0s -s cooldown=1s -s budget=99/1h
        wvm apply fleet""")
    ours = outages()
    run("systemctl stop wvm")
    Path("monitrc").touch(0o600)
    Path("monitrc").write_text(MONIT)
    run('systemd-run --quiet "$PWD/monit/usr/bin/monit" -I -c "$PWD/monitrc"')
    print(json.dumps({"idle_cpu_pct_of_a_core": idle_cpu, "nginx": {"wvm": ours, "monit": outages()}}))


main()
