"""What a checkpoint stores of a fit's place, and how a later fit goes on from there.

The loop knows only `Resuming` (`resuming.py`), or its subclass `ExactResuming` (`exact.py`), which uses the rest:

    while a fit runs       places.py follows where it is, with hooks.py, scores.py, gradients.py and stops.py
    at a checkpoint        saving.py collects each rank's part, in the format that checkpoint.py describes
    when one is loaded     checkpoint.py checks it, and pending.py holds it until the fit has reached its place;
                           loader_plan.py works out where each loader goes on
"""
