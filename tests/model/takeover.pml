/*
 * A model of taking over a run through its witnesses, for the model checker Spin. `xtask/model` checks it.
 * `worklet/src/witness/record.rs` has the same rules for a witness.
 *
 * One run forks into clones, each of which changes its own host once. The run may be aborted at any time, and then
 * undoes what it can. It has three witnesses. Epoch 0 is the launch, and each later epoch is a takeover by a new custodian.
 * Throughout, `e` is an epoch, `c` is a clone and `w` is a witness.
 *
 * Each option of a `do` loop is one atomic action, and Spin tries every order of them. A takeover may start at any time,
 * so a false suspicion needs no action of its own. Neither does a crash, a partition or a lost message, since any
 * action may be put off until the end.
 *
 * The model assumes that hosts tell the truth, that no two custodians share an epoch, and that only a custodian's latest
 * trail is in flight. It has no idempotent steps, children, residents or locks.
 */

/* `xtask/model` sets EPOCHS and CLONES. A run with no clones only reaches a verdict. */
#define MAX_CLONES 2
#define WITNESSES 3

/* `-DBUG=NAME` plants one of these bugs. Each shows that a rule is needed, and that the check can fail. */
#define NO_BUG 0
#define CHANGE_BEFORE_MAJORITY 1
#define WITNESS_ACCEPTS_OLD_TRAIL 2
#define WITNESS_ACCEPTS_OLD_MARK 3
#define MINORITY_TAKES_OVER 4
#define LONGEST_TRAIL_OF_ANY_EPOCH 5
#define MARKS_OF_ONE_WITNESS 6
#define ADOPTED_TRAIL_IS_NOT_COMMITTED 7
#define REBUILT_WITNESS_VOTES 8
#define UNDO_DURING_ATTEMPT 9
#define HOST_BEGINS_IN_OLD_EPOCH 10
#define UNDO_BEFORE_ABORT_IS_COMMITTED 11
#ifndef BUG
#define BUG NO_BUG
#endif

/* A set of witnesses or of clones is a bit mask. */
#define ONLY(member) (1 << (member))
#define HAS(set, member) (((set) & ONLY(member)) != 0)
#define ALL_CLONES (ONLY(CLONES) - 1)
#define ALL_WITNESSES (ONLY(WITNESSES) - 1)
#define IS_MAJORITY(set) (((set) & ((set) - 1)) != 0)

/* It does not matter which majority has answered. Treating them all as one keeps the search small. */
#define WITH_ANSWER(set, w) (IS_MAJORITY((set) | ONLY(w)) -> ALL_WITNESSES : (set) | ONLY(w))

/* A trail is a set of entries. Within an epoch it only grows, so the longer of two trails is the larger number. */
#define RESULT(clone) (1 << (clone))
#define ALL_RESULTS ALL_CLONES
#define UNDONE(clone) (4 << (clone))
#define UNDONE_CLONES(trail) (((trail) >> 2) & ALL_CLONES)
#define ABORTED 16

/* A verdict is a success, or a failure with the set of clones whose changes may remain. It is a trail's last entry. */
#define SUCCEEDED 32
#define FAILED(remaining) (64 | ((remaining) << 7))
#define VERDICT(trail) ((trail) & ~31)
#define MAY_REMAIN(verdict, clone) HAS((verdict) >> 7, clone)

typedef Witness {
    byte promised;  /* The witness refuses every epoch below this one. */
    byte epoch;     /* This epoch wrote the trail. */
    short trail;
    byte marks;     /* The witness keeps the marks of every epoch. */
    bool rebuilt
}

mtype = { Asking, Adopting, Holding };

typedef Custodian {
    mtype phase = Asking;
    byte promises;       /* These witnesses' promises have arrived. */
    byte best_epoch;     /* This is the highest epoch of a trail among the promises. */
    short trail;
    byte marks;          /* These clones may have changed their hosts, as far as the custodian knows. */
    byte accepted;       /* These witnesses have accepted the trail as it now stands. */
    bool may_undo;       /* A majority has accepted the abort. */
    bool delivered
}

mtype = { Unsent, Marking, Running, Ended };

typedef Attempt {
    mtype stage = Unsent;
    byte accepted        /* These witnesses have accepted the attempt's mark. */
}

typedef Host {
    byte epoch;          /* This is the highest epoch of the run that the host has committed. */
    Attempt attempt[EPOCHS];
    bool running;
    bool begun;
    bool changed;
    bool undone
}

Witness witness[WITNESSES];
Custodian custodian[EPOCHS];
Host host[MAX_CLONES];
short reported;          /* This verdict has been delivered, unless it is 0. */

#define MAX(a, b) ((a) > (b) -> (a) : (b))
#define SELF custodian[e]
#define ATTEMPT host[c].attempt[e]
#define VOTES(w) (!witness[w].rebuilt || BUG == REBUILT_WITNESS_VOTES)
#define LACKS_TRAIL(w) \
    (!HAS(SELF.accepted, w) || witness[w].epoch < e || (witness[w].epoch == e && witness[w].trail != SELF.trail))
#define IS_DECIDING (SELF.phase == Holding && VERDICT(SELF.trail) == 0)
#define IS_ABORTED ((SELF.trail & ABORTED) != 0)

/* An operator believes the report, so it must stay true whatever happens after it. */
#define REPORT_IS_TRUE(c) \
    (reported == 0 || (c) >= CLONES \
     || (reported == SUCCEEDED && host[c].changed) \
     || (reported != SUCCEEDED && (MAY_REMAIN(reported, c) || !(host[c].changed || host[c].running))))

inline append(entry) {
    SELF.trail = SELF.trail | (entry);
    SELF.accepted = 0
}

/* A majority has accepted the custodian's trail, so the custodian may act on all of it. */
inline act_on_trail() {
    SELF.phase = Holding;
    SELF.may_undo = IS_ABORTED;
    if
    :: VERDICT(SELF.trail) != 0 ->
        assert(reported == 0 || reported == VERDICT(SELF.trail));
        reported = VERDICT(SELF.trail);
        SELF.delivered = true;
        assert(REPORT_IS_TRUE(0) && REPORT_IS_TRUE(1))
    :: else
    fi
}

/* The custodian of epoch `e` decides how the run ends. */
proctype Custody(byte e) {
end:
    do
    /* The custodian may abort at any time, as on a cancellation. It must if it adopts a clone's mark without its result. */
    :: d_step { IS_DECIDING && !IS_ABORTED ->
        append(ABORTED);
        SELF.may_undo = (BUG == UNDO_BEFORE_ABORT_IS_COMMITTED)
    }
    :: d_step { IS_DECIDING && !IS_ABORTED && (SELF.trail & ALL_RESULTS) == ALL_RESULTS ->
        append(SUCCEEDED)
    }
    /* The custodian may give up on an undo at any time, as it does when a host stays away. */
    :: d_step { IS_DECIDING && IS_ABORTED ->
        append(FAILED(SELF.marks & ~UNDONE_CLONES(SELF.trail)))
    }
    :: d_step { BUG == ADOPTED_TRAIL_IS_NOT_COMMITTED && SELF.phase == Adopting ->
        act_on_trail()
    }
    od
}

/* Witness `w` answers the custodian of epoch `e`. */
proctype Link(byte e; byte w) {
end:
    do
    /* The witness promises the epoch, and the custodian keeps the longest trail of the highest epoch and every mark. */
    :: d_step { SELF.phase == Asking && VOTES(w) && witness[w].promised <= e && !HAS(SELF.promises, w) ->
        witness[w].promised = e;
        SELF.promises = SELF.promises | ONLY(w);
        if
        :: BUG != LONGEST_TRAIL_OF_ANY_EPOCH && witness[w].epoch > SELF.best_epoch ->
            SELF.best_epoch = witness[w].epoch;
            SELF.trail = witness[w].trail
        :: (BUG == LONGEST_TRAIL_OF_ANY_EPOCH || witness[w].epoch == SELF.best_epoch) && witness[w].trail > SELF.trail ->
            SELF.trail = witness[w].trail
        :: else
        fi;
        SELF.marks = (BUG == MARKS_OF_ONE_WITNESS -> witness[w].marks : SELF.marks | witness[w].marks);
        if
        :: IS_MAJORITY(SELF.promises) || BUG == MINORITY_TAKES_OVER ->
            SELF.phase = Adopting;
            SELF.promises = 0;
            SELF.best_epoch = 0
        :: else
        fi
    }
    /* The witness accepts the trail. Only an adoption, an abort and a verdict wait for a majority to do so. */
    :: d_step { SELF.phase != Asking && VOTES(w) && LACKS_TRAIL(w) &&
                (witness[w].promised <= e || BUG == WITNESS_ACCEPTS_OLD_TRAIL) ->
        witness[w].promised = MAX(witness[w].promised, e);
        witness[w].epoch = e;
        witness[w].trail = SELF.trail;
        SELF.accepted = WITH_ANSWER(SELF.accepted, w);
        if
        :: IS_MAJORITY(SELF.accepted) -> act_on_trail()
        :: else
        fi
    }
    od
}

/* Witness `w` accepts the mark of clone `c` in epoch `e`, perhaps long after the clone has its majority. */
proctype Mark(byte e; byte c; byte w) {
end:
    do
    :: d_step { ATTEMPT.stage != Unsent && VOTES(w) && !(HAS(ATTEMPT.accepted, w) && HAS(witness[w].marks, c)) &&
                (witness[w].promised <= e || BUG == WITNESS_ACCEPTS_OLD_MARK) ->
        witness[w].promised = MAX(witness[w].promised, e);
        witness[w].marks = witness[w].marks | ONLY(c);
        ATTEMPT.accepted = WITH_ANSWER(ATTEMPT.accepted, w)
    }
    od
}

/* Clone `c` of epoch `e` changes its host, and that epoch may undo the change. */
proctype Clone(byte e; byte c) {
end:
    do
    /* A clone that no witness has a mark for is sent again. */
    :: d_step { IS_DECIDING && !IS_ABORTED && !HAS(SELF.marks, c) ->
        SELF.marks = SELF.marks | ONLY(c);
        ATTEMPT.stage = Marking
    }
    /* A majority's answers may be old when they arrive, so the host looks at its own epoch again as it begins. */
    :: d_step { ATTEMPT.stage == Marking && (IS_MAJORITY(ATTEMPT.accepted) || BUG == CHANGE_BEFORE_MAJORITY) &&
                (host[c].epoch <= e || BUG == HOST_BEGINS_IN_OLD_EPOCH) ->
        assert(!host[c].begun);
        assert(!host[c].undone);
        host[c].begun = true;
        host[c].running = true;
        ATTEMPT.stage = Running;
        assert(REPORT_IS_TRUE(c))
    }
    :: d_step { ATTEMPT.stage == Running ->
        assert(!host[c].undone);
        host[c].running = false;
        host[c].changed = true;
        ATTEMPT.stage = Ended
    }
    :: d_step { ATTEMPT.stage == Ended && IS_DECIDING && (SELF.trail & RESULT(c)) == 0 ->
        append(RESULT(c))
    }
    /* The host commits the epoch and waits for a running attempt. An epoch undoes its own attempt only after the result. */
    :: d_step { IS_DECIDING && SELF.may_undo && HAS(SELF.marks, c) && (SELF.trail & UNDONE(c)) == 0 &&
                (ATTEMPT.stage == Unsent || (SELF.trail & RESULT(c)) != 0) &&
                host[c].epoch <= e && (!host[c].running || BUG == UNDO_DURING_ATTEMPT) ->
        host[c].epoch = e;
        host[c].changed = false;
        host[c].undone = true;
        append(UNDONE(c));
        assert(REPORT_IS_TRUE(c))
    }
    od
}

/* One witness loses its disk, and comes back as a new incarnation. All witnesses are alike, so witness 0 stands for any. */
proctype Rebuild() {
    d_step {
        witness[0].promised = 0;
        witness[0].epoch = 0;
        witness[0].trail = 0;
        witness[0].marks = 0;
        witness[0].rebuilt = true
    }
}

init {
    byte e, c, w;
    atomic {
        custodian[0].phase = Holding;
        for (e : 0 .. EPOCHS - 1) {
            run Custody(e);
            for (w : 0 .. WITNESSES - 1) {
                run Link(e, w)
            }
#if CLONES > 0
            for (c : 0 .. CLONES - 1) {
                run Clone(e, c);
                for (w : 0 .. WITNESSES - 1) {
                    run Mark(e, c, w)
                }
            }
#endif
        }
        run Rebuild()
    }
    /* Every action makes progress, so each history ends. By then the last custodian must have delivered a verdict. */
    timeout;
    assert(custodian[EPOCHS - 1].delivered)
}
