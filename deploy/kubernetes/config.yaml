# Replace this with the output of `sensorcast init --brokers B --topic T`, and keep `devices`.
name: pumps
kafka: {brokers: "kafka:9092"}
input: {topics: [sensors], time: time, device: device}
step: 1m
channels: [speed, flow, pressure, current, temperature, vibration]
# The pod's memory limit must also cover PyTorch, the trainer and a compiler.
devices: {memory: 2GiB}
