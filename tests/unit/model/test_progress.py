from imagebuild.model.progress import Meter, Reporter
from imagebuild.model.sizes import MIB


def test_the_time_left_follows_the_rate_of_the_current_transfers():
    class Lines(Reporter):
        def transfer(self, progress):
            lines.append(str(progress))

    lines, times = [], iter([0, 0, 10, 20, 20.1, 500, 501])
    meter = Meter(Lines(), "downloading", lambda: next(times))
    for file, done, size in [
        ("a", 0, 100),
        ("b", 0, 300),
        ("a", 100, 100),
        ("b", 100, 300),
        ("b", 300, 300),
        ("c", 0, 4),
        ("c", 1, 4),
    ]:
        meter.update(file, done * MIB, size * MIB)
    assert lines == [
        "downloading: 100 MiB of 400 MiB, 0:00:30 left",
        "downloading: 200 MiB of 400 MiB, 0:00:20 left",
        "downloading: 400 MiB of 400 MiB",
        "downloading: 1 MiB of 4 MiB, 0:00:03 left",
    ]
