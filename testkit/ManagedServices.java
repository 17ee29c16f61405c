import java.nio.charset.StandardCharsets;
import java.security.Provider;
import java.security.Security;
import java.util.Map;
import java.util.Set;
import javax.security.auth.callback.CallbackHandler;
import javax.security.sasl.SaslServer;
import javax.security.sasl.SaslServerFactory;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.common.errors.SaslAuthenticationException;
import org.apache.kafka.common.security.plain.PlainLoginModule;
import org.apache.kafka.common.security.plain.internals.PlainSaslServer;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Broker plugins that emulate the restrictions and the authentication of managed services. */
public class ManagedServices {
    /** Restricts the settings of a topic whose name starts with the name of a service. */
    public static class TopicPolicy implements CreateTopicPolicy {
        public void validate(RequestMetadata request) {
            request.configs().forEach((key, value) -> {
                if (!isAllowed(request.topic().split("[.-]")[0], key, value)) {
                    throw new PolicyViolationException("Setting " + key + " is not allowed.");
                }
            });
        }

        private static boolean isAllowed(String service, String key, String value) {
            return switch (service) {
                case "confluent" -> switch (key) {
                    case "segment.bytes" -> Long.parseLong(value) >= 52_428_800;
                    case "segment.ms" -> Long.parseLong(value) >= 600_000;
                    default -> !key.equals("min.cleanable.dirty.ratio");
                };
                case "serverless" -> Set.of("cleanup.policy", "retention.ms").contains(key);
                case "uncompacted" -> !value.equals("compact");
                default -> true;
            };
        }

        public void configure(Map<String, ?> configs) {}

        public void close() {}
    }

    /** Registers the SASL mechanism AWS_MSK_IAM when the broker loads this class. */
    public static class IamLoginModule extends PlainLoginModule {
        static {
            Security.addProvider(new Provider("IAM", "1", "Emulates MSK IAM") {{
                put("SaslServerFactory.AWS_MSK_IAM", IamServerFactory.class.getName());
            }});
        }
    }

    /** Accepts the access key DUMMYKEY as user alice. It does not verify the signature. */
    public static class IamServerFactory implements SaslServerFactory {
        public String[] getMechanismNames(Map<String, ?> properties) {
            return new String[] {"AWS_MSK_IAM"};
        }

        public SaslServer createSaslServer(String mechanism, String protocol, String serverName,
                Map<String, ?> properties, CallbackHandler handler) {
            return new PlainSaslServer(handler) {
                private boolean isComplete;

                public byte[] evaluateResponse(byte[] response) {
                    String payload = new String(response, StandardCharsets.UTF_8);
                    if (!payload.contains("\"x-amz-credential\":\"DUMMYKEY/")) {
                        throw new SaslAuthenticationException("Access denied");
                    }
                    isComplete = true;
                    return "{\"version\":\"2020_10_22\"}".getBytes(StandardCharsets.UTF_8);
                }

                public boolean isComplete() { return isComplete; }

                public String getAuthorizationID() { return "alice"; }

                public String getMechanismName() { return "AWS_MSK_IAM"; }

                public Object getNegotiatedProperty(String name) { return null; }
            };
        }
    }
}
