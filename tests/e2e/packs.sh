#!/bin/bash
# The real programs that the packs look after, and the ways to break them. It runs as root on a throwaway machine.
# Usage: packs.sh prepare|receiver|cluster | packs.sh break|well|spoil TROUBLE
set -eu
cd /
version=$(basename /usr/lib/postgresql/*)

# Usage: unit NAME LINE...
unit() {
    name=$1
    shift
    printf '%s\n' '[Service]' "$@" >"/etc/systemd/system/$name.service"
}

sql() { sudo -u postgres psql -XAtq -p "$1" -c "$2"; }
certify() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=shop.example -days "$1" \
        -keyout /srv/tls/key.pem -out /srv/tls/certificate.pem 2>/dev/null
}
release() { ln -sfn "$1" /srv/shop/current; }
fill_redis() { head -c "$1" /dev/zero | tr '\0' x | redis-cli -p 6380 -x set "$2"; }
in_background() { systemd-run --quiet --uid postgres "$@"; }

# A container shares its host's memory. As lxcfs would, this gives it a /proc/meminfo of 100 MiB, less what `hog` really has.
prepare_memory() {
    ln -s /usr/bin/python3 /usr/local/bin/hog
    unit hog 'ExecStart=/usr/local/bin/hog /srv/leaky.py /srv/hog'
    cat >/srv/meminfo.py <<'END'
import os, subprocess, time
file = os.open("/srv/meminfo", os.O_WRONLY)
rest = "".join(line for line in open("/srv/meminfo") if not line.startswith(("MemTotal", "MemAvailable")))
while True:
    used = sum(map(int, subprocess.run(["ps", "-o", "rss=", "-C", "hog"], capture_output=True).stdout.split()))
    os.pwrite(file, f"MemTotal:       {102400:8} kB\nMemAvailable:   {102400 - used:8} kB\n{rest}".encode(), 0)
    time.sleep(0.5)
END
    cat /proc/meminfo >/srv/meminfo
    mount --bind /srv/meminfo /proc/meminfo
    unit meminfo 'ExecStart=/usr/bin/python3 /srv/meminfo.py'
}

prepare_own_services() {
    unit api 'ExecStart=/bin/sh -c "test ! -e /srv/api-broken && exec sleep infinity"' '[Install]' WantedBy=multi-user.target
    ln -s /usr/bin/python3 /usr/local/bin/leaky
    cat >/srv/leaky.py <<'END'
import os, sys, time
while not os.path.exists(sys.argv[1] + "-grows") and not os.path.exists(sys.argv[1] + "-always-grows"):
    time.sleep(0.1)
leak = b"x" * (60 << 20)
os.system(f"rm -f {sys.argv[1]}-grows")
time.sleep(9999)
END
    unit leaky 'ExecStart=/usr/local/bin/leaky /srv/leaky.py /srv/leaky'
    mkdir -p /srv/backups /srv/logs /srv/shop/{good,bad}
    touch /srv/backups/done /srv/shop/good/health /srv/shop/released
    unit backup Type=oneshot 'ExecStart=/bin/sh -c "test -e /srv/backup-broken || touch /srv/backups/done"'
    prepare_memory
    mount -t tmpfs -o size=10M tmpfs /srv/logs
    release good
    unit shop 'ExecStart=/usr/bin/python3 -m http.server 8081 --bind 127.0.0.1 --directory /srv/shop/current' StandardError=null
    unit shop-back Type=oneshot 'ExecStart=/bin/ln -sfn good /srv/shop/current'
}

prepare_servers() {
    printf '%s\n' 'frontend site' '  bind 127.0.0.1:8080' '  http-request return status 200' >>/etc/haproxy/haproxy.cfg
    unit cache 'ExecStart=/usr/bin/redis-server --bind 127.0.0.1 --port 6380 --save "" --maxmemory 10mb'

    mkdir /srv/tls
    certify 90
    cat >/srv/tls/nginx.conf <<'END'
pid /run/tls.pid;
events {}
http { server { listen 127.0.0.1:443 ssl; ssl_certificate certificate.pem; ssl_certificate_key key.pem; } }
END
    # shellcheck disable=SC2016
    unit tls 'ExecStart=/usr/sbin/nginx -c /srv/tls/nginx.conf -g "daemon off;"' 'ExecReload=/bin/kill -HUP $MAINPID'
    unit renew Type=oneshot "ExecStart=/bin/bash $0 renew"

    # Neither touches the clock, which the machine shares with its host.
    printf '%s\n' 'local stratum 8' 'allow 127.0.0.1' 'port 11123' 'cmdport 0' 'bindcmdaddress /' 'pidfile /run/ntp.pid' >/srv/ntp.conf
    printf '%s\n' 'server 127.0.0.1 port 11123 iburst minpoll -2 maxpoll 0' 'pidfile /run/chrony.pid' >/srv/chrony.conf
    unit ntp-source 'ExecStart=/usr/sbin/chronyd -d -x -u root -f /srv/ntp.conf'
    unit chrony Type=forking 'ExecStart=/usr/sbin/chronyd -x -u root -f /srv/chrony.conf'

    pg_createcluster --port 5440 -o max_connections=13 -o fsync=off "$version" primary -- --no-sync >/dev/null
    systemctl daemon-reload
    systemctl start "postgresql@$version-primary"
    pg_createcluster --port 5441 -o fsync=off "$version" replica -- --no-sync >/dev/null
    rm -r "/var/lib/postgresql/$version/replica"
    sudo -u postgres pg_basebackup -p 5440 -R --no-sync --checkpoint fast -D "/var/lib/postgresql/$version/replica"
    sql 5440 'CREATE TABLE orders (id int)'
}

# Each request that it gets is a line of /srv/notices.
prepare_receiver() {
    cat >/srv/receiver.py <<'END'
import http.server
class Receiver(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        with open("/srv/notices", "a") as log:
            print(self.path, self.rfile.read(int(self.headers["Content-Length"])).decode(), file=log)
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("", 9000), Receiver).serve_forever()
END
    touch /srv/notices
    unit receiver 'ExecStart=/usr/bin/python3 /srv/receiver.py' '[Install]' WantedBy=multi-user.target
    systemctl enable --now receiver
}

# Each of three machines has a Redis, whose primary is on `one`, and a shop. `lb` has haproxy in front of them.
prepare_cluster() {
    primary=192.0.2.2
    [ "$(hostname)" = one ] || replica="--replicaof $primary 6380"
    unit cache "ExecStart=/usr/bin/redis-server --port 6380 --protected-mode no --dir /tmp --repl-diskless-sync-delay 0 ${replica:-}"
    mkdir /srv/shop
    unit shop 'ExecStartPre=/bin/sh -c "test -e /srv/shop-broken || touch /srv/shop/health"' StandardError=null \
        'ExecStart=/usr/bin/python3 -m http.server 8081 --directory /srv/shop'
    systemctl start cache shop
    [ "$(hostname)" = lb ] || return 0
    cat >>/etc/haproxy/haproxy.cfg <<END
listen shop
  bind 127.0.0.1:8080
  server one 192.0.2.2:8081 check inter 200
  server two 192.0.2.3:8081 check inter 200
listen redis
  mode tcp
  retries 0
  bind 127.0.0.1:6379
  server primary $primary:6380
END
    systemctl start haproxy
    prepare_receiver
}

case "$*" in
cluster) prepare_cluster ;;
prepare)
    prepare_receiver
    prepare_own_services
    prepare_servers
    systemctl start api leaky hog meminfo shop haproxy redis-server cache tls ntp-source chrony "postgresql@$version-replica"
    chronyc waitsync 60 0 0 0.5 >/dev/null
    ;;
receiver) prepare_receiver ;;
renew) [ -e /srv/renewal-broken ] || certify 90 ;;

# What a pack can repair, how to see that it has, and what it cannot repair.
'break api/failed') systemctl kill --signal KILL api ;;
'well api/failed') systemctl is-active api ;;
'spoil api/failed') touch /srv/api-broken && systemctl kill --signal KILL api ;;

'break nginx/down') systemctl kill --signal STOP nginx ;;
'well nginx/down') curl -s -m 1 -o /dev/null http://127.0.0.1 ;;
'spoil nginx/down') echo nonsense >>/etc/nginx/nginx.conf && systemctl kill --signal KILL nginx ;;

'break haproxy/down') systemctl stop haproxy ;;
'well haproxy/down') curl -sf http://127.0.0.1:8080 ;;
'spoil haproxy/down') echo nonsense >>/etc/haproxy/haproxy.cfg && systemctl stop haproxy ;;

'break redis/down') systemctl kill --signal STOP redis-server ;;
'well redis/down') timeout 1 redis-cli ping ;;
'spoil redis/down') echo nonsense >>/etc/redis/redis.conf && systemctl stop redis-server ;;

'break redis-memory/full') fill_redis 3M one && redis-cli -p 6380 config set maxmemory 4mb ;;
'well redis-memory/full') redis-cli -e -p 6380 set small 1 && redis-cli -p 6380 exists one | grep 1 ;;
'spoil redis-memory/full')
    redis-cli -p 6380 config set maxmemory 0
    fill_redis 30M two
    redis-cli -p 6380 config set maxmemory 20mb
    ;;

'break postgresql/down') systemctl kill --signal KILL "postgresql@$version-primary" ;;
'well postgresql/down') sql 5440 'SELECT 1' ;;
'break postgresql/stuck-transaction')
    in_background sh -c '(echo "BEGIN; LOCK orders;"; sleep 999) | psql -p 5440'
    until sql 5440 "SELECT 1 FROM pg_locks WHERE relation = 'orders'::regclass" | grep -q 1; do sleep 0.1; done
    ;;
'well postgresql/stuck-transaction') sql 5440 'BEGIN; LOCK orders NOWAIT' ;;
'break postgresql/connections') for _ in $(seq 9); do in_background sh -c 'sleep 999 | psql -p 5440'; done ;;
'well postgresql/connections') sql 5440 "SELECT count(1) < 5 FROM pg_stat_activity WHERE backend_type = 'client backend'" | grep t ;;
'spoil postgresql/connections') for _ in $(seq 9); do in_background psql -p 5440 -c 'SELECT pg_sleep(999)'; done ;;

'break postgresql-replica/behind') sql 5441 'SELECT pg_wal_replay_pause()' && sql 5440 'CREATE TABLE new (id int)' ;;
'well postgresql-replica/behind') sql 5441 'SELECT 1 FROM new' ;;
'spoil postgresql-replica/behind')
    sql 5441 "ALTER SYSTEM SET recovery_min_apply_delay = '1h'"
    sql 5441 'SELECT pg_reload_conf()'
    sql 5440 'CREATE TABLE newer (id int)'
    ;;

'break disk/full')
    echo new | tee /srv/logs/app.log /srv/logs/app.log.1 /srv/logs/old.db >/dev/null
    touch -d '30 days ago' /srv/logs/old.db
    echo old >/srv/logs/app.log.9.gz
    touch -d '30 days ago' /srv/logs/app.log.9.gz
    mkdir /srv/logs/held.logs
    systemd-run --quiet --unit holder sh -c 'exec 3>/srv/logs/held.log 4>/srv/logs/held.logs/queue.db && rm -r /srv/logs/held.* &&
        echo rows >&4 && head -c 9500K /dev/zero >&3 && exec sleep 999'
    ;;
'well disk/full')
    [ "$(echo /srv/logs/*)" = '/srv/logs/app.log /srv/logs/app.log.1 /srv/logs/old.db' ]
    files=/proc/$(systemctl show --property MainPID --value holder)/fd
    [ ! -s "$files/3" ] && [ -s "$files/4" ]
    ;;
'spoil disk/full') head -c 9500K /dev/zero >/srv/logs/app.log ;;

'break certificate/ending') certify 3 && systemctl reload tls ;;
'well certificate/ending') openssl s_client -connect 127.0.0.1:443 </dev/null 2>/dev/null | openssl x509 -checkend 5000000 ;;
'spoil certificate/ending') touch /srv/renewal-broken && certify 3 && systemctl reload tls ;;

'break clock/adrift') systemctl kill --signal KILL chrony ;;
'well clock/adrift') chronyc waitsync 1 ;;
'spoil clock/adrift') echo nonsense >>/srv/chrony.conf && systemctl kill --signal KILL chrony ;;

'break leak/too-large') touch /srv/leaky-grows ;;
'well leak/too-large') [ "$(ps -o rss= -C leaky)" -lt 40000 ] ;;
'spoil leak/too-large') touch /srv/leaky-always-grows ;;

'break memory/short') touch /srv/hog-grows ;;
'well memory/short') [ "$(ps -o rss= -C hog)" -lt 40000 ] ;;
'spoil memory/short') touch /srv/hog-always-grows ;;

'break job/late') touch -d '2 days ago' /srv/backups/done ;;
'well job/late') find /srv/backups/done -mmin -10 | grep . ;;
'spoil job/late') touch /srv/backup-broken && touch -d '2 days ago' /srv/backups/done ;;

'break rollback/failing') touch /srv/shop/released && release bad ;;
'well rollback/failing') curl -sf http://127.0.0.1:8081/health ;;
'spoil rollback/failing') touch -d '2 days ago' /srv/shop/released && release bad ;;

'break reboot/required') systemctl enable api && rm /srv/api-broken && touch /run/reboot-required ;;
'well reboot/required') [ ! -e /run/reboot-required ] && systemctl is-active api ;;
'spoil reboot/required') touch /srv/api-broken /run/reboot-required ;;

*) echo "packs.sh does not know: $*" >&2 && exit 2 ;;
esac
