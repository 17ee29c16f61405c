# The simulated pumps that feed.py sends.
name: pumps
kafka: {brokers: "kafka:9092"}
input: {topics: [sensors], time: time, device: device}
step: 2s
channels: [speed, flow, pressure, current, temperature, vibration]
