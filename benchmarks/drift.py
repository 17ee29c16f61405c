"""False alarms and detection delay of the drift detector on simulated series. Nothing is timed."""

import numpy as np

from testkit.drift_signals import count_false_alarms, measure_detection_delay

#: Device count, channel count, and whether there is a daily cycle.
FALSE_ALARM_CASES = [(1, 1, False), (1, 7, False), (1, 7, True), (5, 7, True)]
#: Device count, channel count, and autocorrelation of the errors.
DELAY_CASES = [(1, 1, 0), (1, 1, 0.9), (1, 7, 0.9), (5, 7, 0.9)]


def main():
    print("False alarms per 50,000 stationary rows at autocorrelation 0.9, 20 runs (target: 1)")
    for device_count, channel_count, has_daily_cycle in FALSE_ALARM_CASES:
        counts = [
            count_false_alarms(seed, device_count, channel_count, has_daily_cycle)
            for seed in range(20)
        ]
        case = (
            f"{device_count} devices, {channel_count} channels" + ", daily cycle" * has_daily_cycle
        )
        print(f"  {case:36} mean {np.mean(counts):.2f}, max {max(counts)}")
    print("Rows until a doubled error on one channel is detected, 100 runs (target: 300)")
    for device_count, channel_count, correlation in DELAY_CASES:
        delays = [
            measure_detection_delay(seed, device_count, channel_count, correlation)
            for seed in range(100)
        ]
        case = f"{device_count} devices, {channel_count} channels, errors at {correlation}"
        print(f"  {case:36} median {np.median(delays):.0f}, max {max(delays):.0f}")


if __name__ == "__main__":
    main()
