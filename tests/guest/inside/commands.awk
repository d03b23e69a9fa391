# Turns the model's log of one program's run into one line for each field, `COMMAND/OBJECT FIELD VALUE`, in a form
# that is the same from run to run.

BEGIN {
    # Which kind of object a field names.
    split("qp.pd:PD qp.cqn_snd:CQ qp.cqn_rcv:CQ qp.uar_page:UAR qp.remote_qpn:QP cq.uar_page:UAR mkey.pd:PD " \
          "wq.pd:PD qp.srqn_rmpn_xrqn:RMP dct.pd:PD dct.cqn:CQ dct.srqn_xrqn:RMP", pairs, " ")
    for (i in pairs) { split(pairs[i], pair, ":"); kind_named_by[pair[1]] = pair[2] }
    # These follow from where the kernel found free pages, or from a hash of the queue pairs' numbers.
    by_chance = "^(uid|pages|path\\.udp_sport)$|\\.(dbr_addr|log_page_size|log_wq_pg_sz|page_offset)$"
}

# Objects are named by kind and order of creation: CQ1, CQ2. The kernel's own keep their numbers.
function name_of(kind, number) { return (kind, number) in names ? names[kind, number] : number }

# Commands without a uid are the kernel's own business, such as filling its cache of keys.
$1 == "command" && ($3 ~ /^uid=/ || $2 == "CREATE_UCTX") {
    kind = $2
    sub(/^[A-Z0-9]*_/, "", kind)
    for (arrow = 3; $arrow != "->"; arrow++) continue
    object = "-"
    if ($2 ~ /^(CREATE|ALLOC)_/ && $(arrow + 2) ~ /^number=/)
        object = names[kind, substr($(arrow + 2), 8)] = kind (++created[kind])
    else if ($4 ~ /^number=/)
        object = name_of(kind, substr($4, 8))
    command = $2 "/" object
    if (++times[command] > 1) command = command "#" times[command]

    print command, "status", $(arrow + 1)
    for (i = 3; i < arrow; i++) {
        split($i, pair, "=")
        if (pair[1] !~ by_chance && pair[1] != "number")
            print command, pair[1], (pair[1] in kind_named_by ? name_of(kind_named_by[pair[1]], pair[2]) : pair[2])
    }
}
