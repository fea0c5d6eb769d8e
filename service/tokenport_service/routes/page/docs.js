const url = new URL("openapi.json", location.href).href;
SwaggerUIBundle({ url, dom_id: "#reference", deepLinking: true, tryItOutEnabled: true });
