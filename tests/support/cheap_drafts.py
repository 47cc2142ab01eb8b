"""The server, which times its models' steps as usual and then takes drafts to be cheap, whatever it measured."""

import sys

COMMAND = [sys.executable, "-P", __file__]  # without -P, its neighbours would hide libraries

if __name__ == "__main__":
    from warmturn_server.__main__ import main
    from warmturn_server.engine.draft_policy import StepTimes

    measure, given = StepTimes.measure, [StepTimes([1, 2], [1, 1.001]), StepTimes([1, 2], [0.01, 0.011])]
    StepTimes.measure = lambda *arguments: measure(*arguments) and given.pop(0)
    main()
